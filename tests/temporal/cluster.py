"""A real Temporal dev server on loopback, and workers for it: in this process, or in their own."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

from microcrew.temporal.connection import connect
from microcrew.temporal.worker import make_worker

_kept = []  # a stopped worker still holds its open workflows, whose coroutines complain if they are collected


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextmanager
def process(*command, **options):
    with subprocess.Popen(command, **options) as started:
        try:
            yield started
        finally:
            started.kill()


@contextmanager
def dev_server(program):
    """Gives the `engine=` of a new server, which has the namespaces `default` and `other`."""
    port = free_port()
    command = [program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port), "-n", "other"]
    with process(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        assert any(str(port) in line for line in server.stdout), "the server did not start"
        yield f"temporal://127.0.0.1:{port}"


@contextmanager
def worker_thread(crew, engine, **options):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        worker = asyncio.run_coroutine_threadsafe(make_worker(crew, engine, **options), loop).result()
        _kept.append(worker)
        running = asyncio.run_coroutine_threadsafe(worker.run(), loop)
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(worker.shutdown(), loop).result()
            running.result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def worker_process(file, engine, slots=None, **variables):
    """A worker for the `crew` in a file, once it is ready."""
    code = f"from {file.stem} import crew; from microcrew.temporal import work; work(crew, {engine!r}, slots={slots})"
    options = {"cwd": file.parent, "env": os.environ | variables, "stderr": subprocess.PIPE, "text": True}
    with process(sys.executable, "-c", code, **options) as worker:
        assert "Working for" in (line := worker.stderr.readline()), line + worker.stderr.read()
        threading.Thread(target=sys.stderr.writelines, args=[worker.stderr], daemon=True).start()
        yield worker


def histories(engine, workflow_id):
    """The events of a run's latest execution, then those of each of its descendants."""

    async def read():
        client, found, ids = await connect(engine), [], [workflow_id]
        for one in ids:
            found.append((await client.get_workflow_handle(one).fetch_history()).events)
            started = (event.child_workflow_execution_started_event_attributes for event in found[-1])
            ids += filter(None, (child.workflow_execution.workflow_id for child in started))
        return found

    return asyncio.run(read())


def status(engine, workflow_id):
    async def read():
        return (await (await connect(engine)).get_workflow_handle(workflow_id).describe()).status.name

    return asyncio.run(read())
