"""Real servers on loopback, in a thread or as a process."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

from microcrew import Agent, Crew, ModelError, step, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import ask_user


def listening():
    """A socket and its URL, for services that must know each other's address before they start."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


def client(url, **options):
    return httpx.Client(base_url=url, timeout=30, trust_env=False, verify=False, **options)


@contextmanager
def served(app, place=None):
    listener, url = place or listening()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, ws="none"))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        with client(url) as http:
            http.url = url
            yield http
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def process(*arguments, **options):
    """A Python process that serves, with a client for the address that it announces."""
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True, **options) as child:
        try:
            line = child.stderr.readline()
            url = re.search(r"http://\S+", line)
            assert url, line + child.stderr.read()
            with client(url[0]) as http:
                yield child, http
        finally:
            child.kill()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def say(http, query, session="s"):
    reply = http.post("/agent", json={"session_id": session, "query": query})
    assert reply.status_code == 200, reply.text
    return reply.json()["response"]


def crew_of(reply, tools=None, name="helper", **settings):
    with Crew(name, llm=ScriptedLLM(reply), verbose=False, **settings) as crew:
        Agent("Helper", "", "{message}", tools=tools)
    return crew


def recall(request):
    """A reply that shows the conversation that the model saw."""
    return "|".join(message.content for message in request.messages)


def booking(**settings):
    """Asks which city, then for approval, and books. Any message but "book" is just recalled."""
    booked = []

    @tool(approve=True)
    def book(city: str) -> str:
        booked.append(city)
        return f"Booked {city}"

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return call("book", city=last.content) if last.name == "ask_user" else last.content
        return call("ask_user", question="Which city?") if last.content == "book" else recall(request)

    return crew_of(reply, [ask_user, book], **settings), booked


def refunding(*amounts, **settings):
    """Asks for approval of each refund in turn, whatever it is told."""
    paid = []

    @tool(approve=True)
    def refund(euros: int) -> str:
        paid.append(euros)
        return f"Refunded {euros}"

    def reply(request):
        made = sum(message.role == "tool" for message in request.messages)
        return call("refund", euros=amounts[made]) if made < len(amounts) else "Finished."

    return crew_of(reply, refund, **settings), paid


class Gate:
    """A crew whose runs are held until it opens."""

    def __init__(self, **settings):
        self.open, self.prepared, self.entered, self.cancelled = False, [], [], []
        with Crew("gate", **settings) as self.crew:
            step(self.prepare) >> step(self.hold)

    def prepare(self, *, message):
        self.prepared.append(message)
        return message

    async def hold(self, message):
        self.entered.append(message)
        try:
            while not self.open:
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.cancelled.append(message)
            raise
        return message


def events_of(http, run_id, **options):
    reply = http.get(f"/runs/{run_id}/events", **options)
    return [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: ")]


class Refunds:
    """A crew that refunds, and whose last reply is held while `open` is false. `failures` of those replies fail."""

    def __init__(self, approve=False, **settings):
        self.open, self.failures, self.refunded, self.held, self.cancelled = True, 0, [], [], []

        def refund() -> str:
            self.refunded.append(1)
            return "Refunded."

        self.crew = crew_of(self.reply, tool(refund, approve=approve), **settings)

    async def reply(self, request):
        last = request.messages[-1]
        if last.role != "tool":
            return call("refund") if last.content == "refund" else recall(request)
        self.held.append(1)
        try:
            while not self.open:
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.cancelled.append(1)
            raise
        self.failures -= 1
        return ModelError("no credit") if self.failures >= 0 else last.content


@contextmanager
def hanging_up(http, path, body, headers=()):
    """Sends a request, and hangs up at the end of the block."""
    content = json.dumps(body)
    head = {"Host": "localhost", "Content-Type": "application/json", "Content-Length": len(content), **dict(headers)}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in head.items()), "", content]
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as connection:
        connection.sendall("\r\n".join(lines).encode())
        yield
