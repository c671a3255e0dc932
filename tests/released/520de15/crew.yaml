version: 1
name: from_yaml
max_concurrency: 4
budget: {requests: 50, tokens: 100000, seconds: 60}
llm: [{model: "groq:big", temperature: 0}, cerebras]
agents:
  - name: Router
    task_description: Which kind of message is this?
    choices: {question: they want to know something, complaint: they are unhappy}
  - name: Expert
    after: Router
    when: question
    backstory: You know our products.
    task_description: List what to look up.
    task_expected_output: A short list.
    output: list
    max_rounds: 4
    timeout: 30
    tools:
      - ask_user
      - Tasks: office.db
      - Files: {root: office, read_only: true, only: [read_file]}
      - tests.released.programs:look
  - {name: Diplomat, after: Router, when: complaint, task_description: Apologise.}
  - {name: Absent, after: Expert, enabled: false, task_description: Do nothing.}
  - name: Each
    after: Absent
    map:
      - name: Revise
        until: good
        max_rounds: 2
        loop:
          - {name: Writer, task_description: "Write on {item}."}
          - {name: Critic, after: Writer, task_description: Judge it., choices: [good, weak]}
