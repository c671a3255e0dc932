# microcrew run crew.yaml --each leads.csv --key company --out scored.csv --tolerate 25% --store runs.db
name: leads
llm: {model: local, temperature: 0} # --llm overrides it

agents:
  - name: Size
    step: scoring:company_size

  - name: Scorer
    after: Size
    backstory: |-
      We sell software that plans delivery routes. You rate enquiries.
      hot: they make deliveries, and ask for a quote or a demo.
      warm: they make deliveries, but are not ready to buy.
      cold: they make no deliveries, or want something else.
    task_description: "Rate this enquiry from {company}: {note}"
    output: scoring:Rating
