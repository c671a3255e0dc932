"""Who takes part, and the environment of its own that each runs in."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "microcrew-peers"
OPENAI = "openai[aiohttp]==3.76.1"
PINS = {
    "microcrew": [str(ROOT)],
    "agno": ["agno==3.1.10", OPENAI],
    "openai-agents": ["openai-agents==0.28.0", OPENAI],
    "langgraph": [
        "langgraph==1.3.6",
        "langchain==1.7.1",
        "langchain-openai==1.8.11",
        "langgraph-checkpoint-sqlite==3.2.0",
        OPENAI,
    ],
    "smolagents": ["smolagents[openai]==1.26.0", "openai==3.76.1"],
    "pydantic-ai": ["pydantic-ai-slim[openai]==2.82.0", OPENAI],
    "crewai": ["crewai==1.15.44", "openai[aiohttp]==2.54.0"],
}
# Several peers contact their makers unless told not to.
QUIET = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "ANONYMIZED_TELEMETRY": "False",
    "DO_NOT_TRACK": "1",
    "AGNO_TELEMETRY": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class Contestant:
    label: str
    module: str
    environment: str = "microcrew"

    @property
    def python(self):
        return HOME / self.environment / "bin" / "python"


def _peer(name):
    return Contestant(f"{name} {PINS[name][0].partition('==')[2]}", f"on_{name.replace('-', '_')}", name)


OURS = {
    "floor": Contestant("floor: bare aiohttp", "floor"),
    "microcrew": Contestant("microcrew", "on_microcrew"),
    "floor-groq": Contestant("floor: groq post()", "floor_groq"),
    "microcrew-groq": Contestant("microcrew, Groq route", "on_microcrew_groq"),
}
PEERS = {name: _peer(name) for name in PINS if name != "microcrew"}
CONTESTANTS = OURS | PEERS


def install(name):
    """Makes an environment, unless it is there with the same pins. The checkout is installed again every time."""
    if not shutil.which("uv"):
        sys.exit("This benchmark installs its contestants with uv. Run: pip install uv")
    folder, wanted = HOME / name, "\n".join([sys.version, *PINS[name]])
    stamp = folder / "pins.txt"
    if not (stamp.exists() and stamp.read_text() == wanted):
        print(f"Installing {name} in {folder}", file=sys.stderr)
        subprocess.run(["uv", "venv", "-q", "--clear", "--python", sys.executable, folder], check=True)
    elif name != "microcrew":
        return
    command = ["uv", "pip", "install", "-q", "--compile-bytecode", "--reinstall-package", "microcrew"]
    subprocess.run([*command, "--python", folder / "bin" / "python", *PINS[name]], check=True)
    stamp.write_text(wanted)


def isolate(arguments):
    """Replaces this process by `arguments` in a network with only loopback. Returns where that is not permitted."""
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare") and subprocess.run([*command, "true"], capture_output=True).returncode == 0:
        os.execvp("unshare", [*command, *arguments])
    print("`unshare` and `ip` can't cut off the network here: only variables keep the peers quiet.", file=sys.stderr)
