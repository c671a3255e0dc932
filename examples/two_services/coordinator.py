"""The coordinator of a kettle shop. It passes questions to the knowledge base, and knows the company's voice."""

import os

from microcrew import Agent, Crew, Remote, When, step

TOKEN = os.environ.get("MICROCREW_TOKEN")  # if it is set, both services require it

with Crew("coordinator") as crew:

    @step
    def sort(*, message: str) -> str:
        # A Remote labels what it sends by the node that wrote it.
        return "draft" if '<context from="Draft">' in message else "question"

    knowledge_base = Remote(
        "Knowledge base", os.environ.get("KNOWLEDGE_BASE_URL", "http://127.0.0.1:8081"), token=TOKEN
    )
    voice = Agent(
        "Voice",
        "You write for Copper Kettle Co. Its voice is warm and cheerful, and brief.",
        "{message}\n\nRewrite the draft in our voice, in two sentences. Keep its facts and numbers, and add none.",
        'The reply alone, beginning with "Thanks for asking!"',
    )
    sort >> When("question") >> knowledge_base
    sort >> When("draft") >> voice
