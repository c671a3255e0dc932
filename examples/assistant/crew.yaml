# A personal assistant: microcrew run examples/assistant/crew.yaml --chat --quiet
# To switch an agent off, set its `enabled` to false. The router then stops offering it.
name: assistant
llm: {model: local, temperature: 0} # or ollama:llama3.2; --llm overrides it

agents:
  - name: Router
    backstory: You sort the user's messages.
    task_description: "Which kind of request is this?"
    choices:
      chat: small talk, advice, or facts about the user
      search: news or facts to look up on the web
      file: read, write or list files
      data: figures from a CSV file, or a summary of a long text
      task: the to-do list and reminders
      email: read, find or send email

  - name: Chat
    enabled: true
    after: Router
    when: chat
    backstory: You are a friendly assistant with a memory. Answer briefly.
    task_description: "{message}"
    tools:
      - Memory: {path: memory.db}
    max_rounds: 2

  - name: Search
    enabled: true
    after: Router
    when: search
    backstory: You search the web, and answer briefly from what you find.
    task_description: "{message}"
    tools:
      - Web: {max_results: 3}
    max_rounds: 3

  - name: File
    enabled: true
    after: Router
    when: file
    backstory: You keep the user's files. If a detail is missing, ask the user.
    task_description: "{message}"
    tools:
      - Files: {root: workspace}
      - ask_user
    max_rounds: 3

  - name: Data
    enabled: true
    after: Router
    when: data
    backstory: You analyse the user's files. If a detail is missing, ask the user.
    task_description: "{message}"
    tools:
      - Data: {root: workspace}
      - ask_user
    max_rounds: 3

  - name: Task
    enabled: true
    after: Router
    when: task
    backstory: You keep the user's to-do list. If a detail is missing, ask the user.
    task_description: "{message}"
    tools:
      - Tasks: {path: tasks.db}
      - ask_user
    max_rounds: 3

  - name: Email
    enabled: false # first fill in your account below, and put EMAIL_PASSWORD in .env
    after: Router
    when: email
    backstory: You handle the user's email. If a detail is missing, ask the user.
    task_description: "{message}"
    tools:
      - Email: {address: you@example.com, imap: imap.example.com, smtp: smtp.example.com}
      - ask_user
    max_rounds: 4
