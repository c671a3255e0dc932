"""A model on loopback that stops in the middle of its reply, so that a test can see what has streamed."""

import json
import threading
from contextlib import ExitStack

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from microcrew import LLM
from tests.serve.serving import served


class HalfSpoken(ExitStack):
    """Says `first`, and `second` once `go_on` is set."""

    def __init__(self, first, second):
        super().__init__()
        self.go_on, self.requests = threading.Event(), 0

        def chunks():
            self.requests += 1
            yield _chunk(first)
            self.go_on.wait()
            yield _chunk(second, "stop")
            yield "data: [DONE]\n\n"

        app = FastAPI()
        app.post("/chat/completions")(lambda: StreamingResponse(chunks(), media_type="text/event-stream"))
        self.llm = LLM("halves", base_url=self.enter_context(served(app)).url)
        self.callback(self.go_on.set)


def _chunk(text, finish=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"
