"""Running one contestant on one workload, in a fresh process, and checking that it did the work."""

import asyncio
import json
import os
import signal
import ssl
import sys
import tempfile
import time
from pathlib import Path

from environments import CONTESTANTS, HOME, QUIET
from server import Model, serve
from workloads import WORKLOADS

WORKER = Path(__file__).resolve().with_name("worker.py")
AUTHORITY = HOME / "authority.pem"
START = 120  # seconds for imports and the warm-up, after which a process counts as stuck


async def measure(contestant, name, size, seconds, profile):
    """The figures of one run. If it has none, `outcome` says why."""
    workload = WORKLOADS[name](size) if size else WORKLOADS[name]()
    if name == "limit":
        from limited import Limited  # it needs the checkout installed here too, which a quick loop is spared

        model = Limited(workload)
    else:
        model = Model(workload)
    tls = _tls() if name == "rounds" else None
    server = await serve(model, tls)
    url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    command = [CONTESTANTS[contestant].python, WORKER, CONTESTANTS[contestant].module, name, url]
    command += [str(size), str(seconds)]
    if profile:
        command.append(HOME / f"{contestant}-{name}.prof")
        print(f"Profile: {command[-1]}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        began, cpu = time.perf_counter(), time.process_time()
        status = await _run(command, Path(folder), seconds + START, {"SSL_CERT_FILE": str(AUTHORITY)} if tls else {})
        figures = {"process": time.perf_counter() - began, "server_cpu": time.process_time() - cpu} | model.notes()
        server.close()
        if status == -signal.SIGALRM:
            return figures | {"outcome": f"over the {seconds} s limit"}
        if status != 0:
            log = Path(folder, "log").read_text(errors="replace")[-2_000:]
            if figures.get("refusals") and "rate limit" in log.lower():
                return figures | {"outcome": "gave up"}
            return figures | {"outcome": "failed", "why": log or f"exit status {status}"}
        figures |= json.loads(Path(folder, "figures.json").read_text())
    if fault := model.fault(figures):
        figures |= {"outcome": "failed", "why": fault}
    return figures


def _tls():
    """A server's context, by an authority that is made for this measurement and that the contestant trusts."""
    import trustme

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(AUTHORITY)
    return context


async def _run(command, folder, seconds, variables):
    """The exit status, or None past the time limit. The process sees none of the user's keys, proxies or settings."""
    env = QUIET | variables | {"PATH": os.defpath, "HOME": str(HOME), "LANG": "C.UTF-8"}
    with open(folder / "log", "w") as log:
        streams = {"stdin": asyncio.subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = await asyncio.create_subprocess_exec(*command, cwd=folder, env=env, **streams)
    try:
        return await asyncio.wait_for(process.wait(), seconds)
    except TimeoutError:
        return None
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
