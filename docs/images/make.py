"""Makes the pictures in this folder from real runs on the embedded model: `python docs/images/make.py`.

Needs `microcrew[local]`, Playwright and `chromium`.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from microcrew import Agent, Crew, Human, Loop, Map, When, step, tool

HERE = Path(__file__).resolve().parent


@tool
def write_str_to_txt(string_data: str, txt_filename: str) -> None:
    """Write text to a file."""
    Path(Path(txt_filename).name).write_text(string_data, encoding="utf-8")


@tool
def web_search(query: str) -> str:
    """Search the web."""
    raise NotImplementedError("This crew is only drawn.")


def poem_crew() -> Crew:
    with Crew("poem", llm="local") as crew:
        poet = Agent("Poet", "You are a poet.", "Write one short line about {topic}.")
        translator = Agent("Translator", "You translate verse.", "Put the poem into Spanish.", "The translation alone.")
        writer = Agent("Writer", "You keep files.", "Save the poem as poem.txt.", tools=write_str_to_txt)
        poet >> translator >> writer
    return crew


def flow_crew() -> Crew:
    def sufficient(verdict: str) -> bool:
        return verdict == "sufficient"

    with Crew() as crew:
        triage = Agent("Triage", "", "")
        with Loop(until=sufficient, name="research") as research:
            Agent("Researcher", "", "", tools=web_search) >> Agent("Editor", "", "")
        with Map(name="sections") as sections:
            Agent("Drafter", "", "")
        publish = step(print, name="publish")
        triage >> When("hard") >> research >> sections >> Human("Reviewer", "Is it ready?") >> publish
        triage >> When("easy") >> Agent("Quick answer", "", "") >> publish
    return crew


def save(picture, name: str) -> None:
    (HERE / name).write_bytes(picture.pipe(format="svg"))


def screenshot(report: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1100, "height": 800}, device_scale_factor=1.5)
        page.goto(report.resolve().as_uri())
        page.click("summary[title='Translator']")
        page.mouse.move(0, 0)
        page.screenshot(path=HERE / "report.png", full_page=True)


if __name__ == "__main__":
    crew = poem_crew()
    save(crew.plot(), "crew.svg")
    save(flow_crew().plot(), "flow.svg")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        result = crew.run({"topic": "the sea"})
        save(result.plot(), "result.svg")
        screenshot(result.report("run.html"))
