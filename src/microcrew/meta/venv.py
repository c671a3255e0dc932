"""Running approved code in a subprocess, with packages of its own. This is no sandbox."""

from __future__ import annotations

import asyncio
import hashlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import venv
from contextlib import suppress
from pathlib import Path
from typing import Any

from microcrew import _sync
from microcrew.errors import ToolError
from microcrew.meta.sandbox import MAX_OUTPUT, PRELUDE, Source, program, read_output

PACKAGE = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,98}[A-Za-z0-9])?")  # with no dot, which pip may take for a file
INSTALL_SECONDS = 600
_FOR_CODE = re.compile(r"PATH|LANG|LC_\w+|TZ|SYSTEMROOT")
_FOR_PIP = re.compile(rf"{_FOR_CODE.pattern}|HOME|APPDATA|PIP_\w+|\w+_PROXY|SSL_CERT_\w+|\w+_CA_BUNDLE", re.IGNORECASE)
_RUNNER = """
import sys
from pathlib import Path
here, names = Path.cwd(), {"__name__": "__main__"}
exec(sys.argv[1], names)
exec((here / "program").read_text("utf-8"), names)
(here / "output").write_text(names["_output"], "utf-8", "replace")
"""
_creating = threading.Lock()


class Venv:
    """A toolbox's virtual environment, and the sources that a person allowed to run in it.

    Both have hidden names, which `Files` does not write to, so that a model can't approve its own code.
    """

    def __init__(self, folder: Path) -> None:
        self.root, self.approved = folder / ".venv", folder / ".approved"

    def mark(self, source: Source) -> Path:
        """The file that exists once exactly this source is approved."""
        return self.approved / hashlib.sha256(source.text.encode()).hexdigest()

    def approve(self, source: Source) -> None:
        self.approved.mkdir(exist_ok=True)
        self.mark(source).touch()

    async def run(self, source: Source, arguments: dict[str, Any] | None, seconds: float) -> Any:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "program").write_text(program(source, arguments), "utf-8")
            await self._python(["-c", _RUNNER, PRELUDE], folder, _FOR_CODE, seconds)
            with suppress(FileNotFoundError), Path(folder, "output").open(encoding="utf-8") as output:
                return read_output(output.read(MAX_OUTPUT + 1))
        raise ToolError("It exited without returning a value.")

    async def install_package(self, package: str) -> str:
        """Wheels only, so that installing runs none of the package's code."""
        with tempfile.TemporaryDirectory() as folder:
            command = ["-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--only-binary=:all:"]
            await self._python([*command, "--", package], folder, _FOR_PIP, INSTALL_SECONDS)
        return f"Installed {package}."

    def _interpreter(self) -> Path:
        with _creating:
            if not (ready := self.root / "ready").exists():
                try:
                    venv.create(self.root, with_pip=True, symlinks=os.name != "nt")
                except (OSError, subprocess.CalledProcessError, SystemExit) as error:
                    raise ToolError(f"Can't make {self.root} ({error}). Python needs venv and ensurepip.") from None
                ready.touch()
        return self.root / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    async def _python(self, arguments: list[str], folder: str, passed: re.Pattern[str], seconds: float) -> None:
        env = {"HOME": folder} | {name: value for name, value in os.environ.items() if passed.fullmatch(name)}
        python, pipe, null = await _sync.call(self._interpreter), subprocess.PIPE, subprocess.DEVNULL
        process = await asyncio.create_subprocess_exec(
            python, "-I", *arguments, cwd=folder, env=env, stdin=null, stdout=null, stderr=pipe, start_new_session=True
        )
        said = b""
        try:
            async with asyncio.timeout(seconds):
                while process.stderr and (more := await process.stderr.read(65_536)):
                    said = (said + more)[-2000:]
                await process.wait()
        except TimeoutError:
            raise ToolError(f"It was stopped at its time limit of {seconds:g} s.") from None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                process.kill() if os.name == "nt" else os.killpg(process.pid, signal.SIGKILL)
            await process.communicate()
        if process.returncode:
            last = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise ToolError(last or f"It ended with the exit code {process.returncode}.")
