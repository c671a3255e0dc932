"""The loopback model: as little HTTP as will do, so that it is never what is measured. It notes who asked what."""

import asyncio
import json
import re
from collections import Counter

from workloads import ROUNDS, TERMS, add, read_page

JOB, DONE = re.compile(rb"job-(\w+)-(\d+)"), re.compile(rb"done-(\w+)")
LENGTH, OFFERS_ADD = re.compile(rb"(?i)\r\ncontent-length: *(\d+)"), re.compile(rb'"name": ?"add"')
SUM = str(sum(TERMS.values())).encode()


STREAMS = re.compile(rb'"stream": ?true')
REMARK = "I have not found the rule yet, so I will go on and read the next page of the handbook."


def response(status, body, headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"content-type": "application/json", "content-length": len(content), **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Status\r\n{lines}\r\n".encode() + content


def completion(text=None, call=None, usage=(30, 5), call_id="call_1"):
    message = {"role": "assistant", "content": text}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if call else "stop"}
    tokens = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1_700_000_000, "model": "test-model"}
    return head | {"choices": [choice], "usage": tokens}


def streamed(whole):
    """A completion as server-sent events: a word, or four characters of a call's arguments, in each."""
    (choice,) = whole["choices"]
    words = re.findall(r"\S+ ?", choice["message"]["content"] or "")
    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in words)]
    for call in choice["message"].get("tool_calls", ()):
        deltas.append({"tool_calls": [{"index": 0, **call, "function": call["function"] | {"arguments": ""}}]})
        pieces = re.findall(".{1,4}", call["function"]["arguments"])
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in pieces]
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    last = {"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}
    chunks.append(head | {"choices": [last], "usage": whole["usage"]})
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return response(200, events.encode(), {"content-type": "text/event-stream"})


class Model:
    """Answers one measurement's requests, and then says whether they were the workload's."""

    def __init__(self, workload):
        self.workload, self.answered, self.asked_tool, self.faults = workload, Counter(), 0, []
        self.needs = {node.name: set(node.needs) for node in workload.graph}

    def reply(self, body):
        """The delay and the response. The body is searched, which is cheaper than parsing it."""
        if not (job := JOB.search(body)):
            self.faults.append("a request held no task")
            return 0, response(400, {"error": {"message": "The request holds no task."}}, {})
        name, delay = job[1].decode(), int(job[2]) / 1000
        if self.workload.tool is read_page:
            if not STREAMS.search(body):
                self.faults.append("a request asked for no stream")
            if (page := body.count(b"end-of-page")) < ROUNDS:
                self.asked_tool += name != "warm"
                return delay, streamed(completion(REMARK, ("read_page", {"page": page}), call_id=f"call_{page}"))
        if self.workload.tool is add and SUM not in body and OFFERS_ADD.search(body):
            self.asked_tool += name != "warm"
            return delay, response(200, completion(call=("add", TERMS)), {})
        if name != "warm":
            self.answered[name] += 1
            if {sender.decode() for sender in DONE.findall(body)} != self.needs[name]:
                self.faults.append(f"{name} did not get exactly the outputs that it needs")
        return self.answer(name, delay, body)

    def answer(self, name, delay, body):
        said = completion(f"done-{name}")
        if b'"final_answer"' in body:  # smolagents takes an answer only as a call
            said = completion(call=("final_answer", {"answer": f"done-{name}"}), call_id="call_last")
        return delay, streamed(said) if self.workload.tool is read_page else response(200, said, {})

    def notes(self):
        """Figures that only the server knows."""
        return {}

    def fault(self, figures):
        """Why the run did not do exactly the work, if it did not."""
        runs = self.workload.runs
        calls = runs * {None: 0, add: 1, read_page: ROUNDS}[self.workload.tool]
        if self.answered != dict.fromkeys(self.needs, runs):
            return f"{self.answered.total()} answers were served, where each of {len(self.needs)} agents needs {runs}"
        if not self.asked_tool == figures["tool_calls"] == calls:
            return f"the tool was asked for {self.asked_tool} times and ran {figures['tool_calls']}, not {calls}"
        if figures["right"] != runs:
            return f"{figures['right']} of {runs} runs returned the last agent's answer"
        return next(iter(self.faults), None)


class Connection(asyncio.Protocol):
    def __init__(self, model):
        self.model, self.held = model, bytearray()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.held += data
        if (head := self.held.find(b"\r\n\r\n")) < 0:
            return
        length = LENGTH.search(self.held, 0, head)
        if len(self.held) < head + 4 + (int(length[1]) if length else 0):
            return
        body, self.held = bytes(self.held[head + 4 :]), bytearray()
        delay, reply = self.model.reply(body)
        if delay:
            asyncio.get_running_loop().call_later(delay, self.send, reply)
        else:
            self.send(reply)

    def send(self, reply):
        if not self.transport.is_closing():
            self.transport.write(reply)


async def serve(model, tls=None):
    loop = asyncio.get_running_loop()
    return await loop.create_server(lambda: Connection(model), "127.0.0.1", 0, backlog=4096, ssl=tls)
