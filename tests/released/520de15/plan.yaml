version: 1
name: plan
agents:
- name: Thinker (draft)
  backstory: 'Your role: thinker. Think step by step, then give your answer.'
  task_description: |-
    The team's goal: Square a number.

    Your task: Choose a number.
  tools:
  - ask_user
- name: Thinker
  after:
  - Thinker (draft)
  backstory: 'Your role: thinker. Check the draft answer, and correct it if it is wrong. Reply with the final answer alone.'
  task_description: |-
    The team's goal: Square a number.

    Your task: Choose a number.
- name: Worker
  after:
  - Thinker
  backstory: 'Your role: worker. Use your tools. If you can''t do the task, say so.'
  task_description: |-
    The team's goal: Square a number.

    Your task: Square it.
  tools:
  - tests.released.programs:send
  - ask_user
  - Toolbox:
      folder: written/meta
      only: square
