"""A poet, a Spanish translator, and a writer whose tool saves poem.txt.

It runs on Groq if GROQ_API_KEY is set, and otherwise on the embedded model.
"""

from pathlib import Path

from microcrew import Agent, Crew, tool


@tool
def write_str_to_txt(string_data: str, txt_filename: str) -> str:
    """Write text to a file."""
    name = Path(txt_filename).name  # a model chose it, so keep it in this folder
    if not name.endswith(".txt"):
        raise ValueError("The file's name must end in .txt.")
    Path(name).write_text(string_data, encoding="utf-8")
    return f"Saved {name}."


with Crew() as crew:
    poet = Agent("Poet", "You are a poet.", "Write a four-line poem about {topic}.", "Just the poem.")
    translator = Agent(
        "Translator", "You translate verse.", "Translate the poem into Spanish.", "Just the Spanish poem."
    )
    writer = Agent("Writer", "You keep files.", "Save the whole poem as poem.txt.", tools=write_str_to_txt)
    poet >> translator >> writer

if __name__ == "__main__":
    crew.run({"topic": "the sea"})
