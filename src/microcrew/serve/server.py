"""The server's process: its socket, and a clean stop."""

from __future__ import annotations

import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import uvicorn
from fastapi import FastAPI

from microcrew.records.errors import ConfigError
from microcrew.serve.guard import is_loopback


def run_server(app: FastAPI, host: str, port: int) -> None:
    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            print(f"Serving {app.title} at http://{address} (its API is described at /docs)", file=sys.stderr)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await app.state.service.stop()  # first, since uvicorn waits for the requests that wait for runs
            await super().shutdown(sockets)

    if not (app.state.is_guarded or is_loopback(host)):
        raise ConfigError(f"Other machines can reach {host!r}, so it needs a token. Set MICROCREW_TOKEN to a secret.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Can't listen on {host}:{port} ({error}). Choose another address or port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own making
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=75, timeout_graceful_shutdown=2)
    with listener, suppress(KeyboardInterrupt), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            # Once it has stopped, uvicorn raises the signal again, which would make a clean stop look like a kill.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        Server(config).run([listener])
