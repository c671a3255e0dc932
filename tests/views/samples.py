"""Material for the views' tests."""

import io

from PIL import Image


def picture(colour):
    """A small PNG."""
    file = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(file, "PNG")
    return file.getvalue()


# A writer, and a person who sends the draft back until it will do.
REVIEW_LOOP = """
from microcrew import Agent, Crew, Human, Loop
from microcrew.testing import ScriptedLLM

def write(request):
    return "A short draft." if "Make it shorter." in request.prompt else "A long and winding draft."

with Crew(llm=ScriptedLLM(write)) as crew, Loop(until=lambda said: said == "ok"):
    Agent("Writer", "", "Write a notice.") >> Human("Editor", "Say ok, or what to change.")
result = crew.run()
print("Published:", result["Writer"].output)
"""
