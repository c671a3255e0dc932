# A personal assistant: microcrew run examples/assistant/crew.yaml --chat --quiet
# An agent with `sees: []` is not shown the router's word, which a small model would take for a detail of its task.
# To switch an agent off, set its `enabled` to false. The router then stops offering it.
name: assistant
# Given a line of thought, the embedded model answers the message instead of routing it.
llm: {model: local, temperature: 0, reasoning: none} # or ollama:llama3.2; --llm overrides it

agents:
  - name: Router
    backstory: "You pass each of the user's messages to one of these helpers:"
    task_description: "Message: {message}\nWhich helper is it for?"
    choices:
      smalltalk: greetings, jokes, advice and poems; also facts about the user, to remember or recall
      web: questions about the world, such as facts, news, weather and prices
      files: opens, creates, saves and lists the user's files and documents
      data: answers questions about a CSV file, spreadsheet or table; it also summarises a file
      todo: "the user's to-do list: adds tasks and reminders, says what is due, and marks tasks as done"
      email: reads, searches and sends the user's email
    examples:
      - {input: Remember that I am allergic to peanuts., output: smalltalk}
      - {input: I must pay the rent by Monday., output: todo}
      - {input: "What is the population of Peru?", output: web}
      - {input: Put my address into contact.txt., output: files}
      - {input: "What's the highest score in results.csv?", output: data}
      - {input: Mark task 2 as done., output: todo}
      - {input: "Where do I live?", output: smalltalk}
      - {input: Read diary.md to me., output: files}

  - name: Chat
    enabled: true
    after: Router
    when: smalltalk
    sees: []
    backstory: You are a friendly assistant with a memory. Answer briefly.
    task_description: "{message}"
    tools:
      - Memory: {path: memory.db}
    max_rounds: 2

  - name: Search
    enabled: true
    after: Router
    when: web
    sees: []
    backstory: You search the web, and answer briefly from what you find.
    task_description: "{message}"
    tools:
      - Web: {max_results: 3}
    max_rounds: 3

  - name: File
    enabled: true
    after: Router
    when: files
    sees: []
    backstory: You keep the user's files. If a detail is missing, ask the user.
    task_description: "{message}"
    tools:
      - ask_user
      - Files: {root: workspace}
    max_rounds: 3

  - name: Data
    enabled: true
    after: Router
    when: data
    sees: []
    backstory: You analyse the user's files.
    task_description: "{message}"
    tools:
      - ask_user
      - Data: {root: workspace}
    max_rounds: 3

  - name: Task
    enabled: true
    after: Router
    when: todo
    sees: []
    backstory: You keep the user's to-do list, and add what they must do. If they don't say what, ask. It needs no due day.
    task_description: "{message}"
    tools:
      - ask_user
      - Tasks: {path: tasks.db}
    max_rounds: 3

  - name: Email
    enabled: false # first fill in your account below, and put EMAIL_PASSWORD in .env
    after: Router
    when: email
    sees: []
    backstory: You handle the user's email. If a detail is missing, ask the user.
    task_description: "{message}"
    tools:
      - ask_user
      - Email: {address: you@example.com, imap: imap.example.com, smtp: smtp.example.com}
    max_rounds: 4
