site_name: microcrew
use_directory_urls: false  # so that the site also opens from disk
exclude_docs: "*.py"
hooks: [docs/outside_links.py]

theme:
  name: material
  font: false  # so that the site loads no font from elsewhere
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            members: []  # a class shows only the members that the API page lists for it
            filters: ["!^_"]
            show_overloads: false
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_root_heading: true
            heading_level: 3
            show_bases: false
            show_source: false
            show_attribute_values: false

nav:
  - Contents: README.md
  - Guide:
      - The basics:
          - guide/agents.md
          - guide/tools.md
          - guide/crews.md
          - guide/control-flow.md
          - guide/seeing.md
      - Models and money:
          - guide/models.md
          - guide/local-model.md
          - guide/budgets.md
      - People and secrets:
          - guide/approvals.md
          - guide/conversations.md
          - guide/deps.md
      - Never lose a run:
          - guide/resuming.md
          - guide/stores.md
      - Real jobs:
          - guide/tables.md
          - guide/half-price.md
          - guide/documents.md
          - guide/toolkits.md
          - guide/meta-agent.md
      - Test and improve:
          - guide/testing.md
          - guide/evaluation.md
          - guide/improving.md
      - Serve and scale:
          - guide/service.md
          - guide/remote.md
          - guide/scaling.md
      - Other ways in:
          - guide/yaml.md
          - guide/from-crewai.md
  - Reference:
      - reference/api.md
      - reference/results.md
      - reference/events.md
      - reference/command-line.md
      - reference/agents.md
      - reference/tools.md
      - reference/crews.md
      - reference/control-flow.md
      - reference/seeing.md
      - reference/models.md
      - reference/local-model.md
      - reference/budgets.md
      - reference/approvals.md
      - reference/conversations.md
      - reference/deps.md
      - reference/resuming.md
      - reference/stores.md
      - reference/tables.md
      - reference/half-price.md
      - reference/documents.md
      - reference/toolkits.md
      - reference/meta-agent.md
      - reference/testing.md
      - reference/evaluation.md
      - reference/service.md
      - reference/remote.md
      - reference/scaling.md
      - reference/yaml.md
      - reference/from-crewai.md
      - reference/reliability.md
      - reference/limits.md
      - reference/formats.md
      - reference/architecture.md
