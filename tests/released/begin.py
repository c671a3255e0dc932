"""Begins runs on Temporal, and leaves some of them under way. It prints the answers that the paused ones wait for.

python -m tests.released.begin temporal://127.0.0.1:7233
"""

import json
import os
import sys
import threading

from microcrew.temporal import work
from tests.released import programs
from tests.released.runs import answers_to

FINISHED = ["typed_output", "tools", "agent_as_tool", "loop", "steps", "loop_in_map", "equal_items", "large_map"]
PAUSED = ["approval", "question", "questions_in_map"]
PAUSED += [name for name in ("attachments", "human", "hidden_inputs", "constants", "rows") if name in programs.PROGRAMS]
UNDER_WAY = "half_a_map"
ON_TEMPORAL = [*FINISHED, *PAUSED, UNDER_WAY]


def in_background(function, *arguments, **options):
    threading.Thread(target=function, args=arguments, kwargs=options, daemon=True).start()


def begin(engine):
    """Its workers go on in the background, and one of their calls never ends."""
    for name in ON_TEMPORAL:
        in_background(work, programs.build(name), engine)
    answers = {}
    for name in FINISHED + PAUSED:
        result = programs.build(name).run(programs.PROGRAMS[name].inputs, run_id=name, engine=engine)
        answers[name] = answers_to(result.questions)

    programs.trouble["wren"] = "hangs"
    crew, replies = programs.build(UNDER_WAY), threading.Semaphore(0)
    crew.on_event = lambda event: event.kind == "model_finished" and replies.release()
    in_background(crew.run, programs.BIRDS, run_id=UNDER_WAY, engine=engine)
    for _ in programs.BIRDS["birds"][1:]:
        assert replies.acquire(timeout=60)
    return answers


if __name__ == "__main__":
    print(json.dumps(begin(sys.argv[1])), flush=True)
    os._exit(0)  # as if the workers and the caller were killed
