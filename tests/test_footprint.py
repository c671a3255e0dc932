"""A plain run stays small enough to follow."""

import asyncio
import sys
from pathlib import Path

import microcrew
from microcrew import LLM, Agent, Crew

PACKAGE = str(Path(microcrew.__file__).parent)


def test_a_plain_run_calls_few_files_and_its_request_is_near_the_top(model_server):
    def save(text: str) -> None:
        """Save a text."""

    with Crew(llm=LLM("m", base_url=model_server.url), verbose=False) as crew:
        (
            Agent("Poet", "", "Write on {topic}.")
            >> Agent("Translator", "", "Go.")
            >> Agent("Writer", "", "Go.", tools=save)
        )
    files, depths = set(), []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            files.add(frame.f_code.co_filename.removeprefix(PACKAGE))
            if frame.f_code.co_name == "post":
                depths.append(sum(one.f_code.co_filename.startswith(PACKAGE) for one in callers(frame)))

    def callers(frame):
        while frame:
            yield frame
            frame = frame.f_back

    async def twice():
        await crew.arun({"topic": "the sea"})
        sys.setprofile(note)
        try:
            await crew.arun({"topic": "the sea"})
        finally:
            sys.setprofile(None)

    asyncio.run(twice())
    assert max(depths) <= 10
    assert len(files) <= 26, sorted(files)
