"""Start the coordinator and the knowledge base as two processes, and put questions to the coordinator.

    python examples/two_services/run.py "How long is the warranty?"    # ask, then stop both
    python examples/two_services/run.py --gemini                       # serve until Ctrl-C; needs GEMINI_API_KEY

A question goes to the coordinator, on to the knowledge base, and back to the coordinator to be restyled.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from microcrew import Crew, Remote, RunError


def is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start(stack: ExitStack, name: str, port: int, llm: str | None) -> subprocess.Popen:
    if is_open(port):
        sys.exit(f"Port {port} is taken. Choose others with --ports.")
    command = [sys.executable, "-m", "microcrew", "serve", f"{Path(__file__).with_name(name)}:crew", f"--port={port}"]
    child = subprocess.Popen([*command, f"--llm={llm}"] if llm else command)
    stack.callback(child.wait)
    stack.callback(child.terminate)
    while not is_open(port):
        if child.poll() is not None:
            sys.exit(f"{name} did not start.")
        time.sleep(0.1)
    return child


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--llm", help="such as local or ollama:llama3.2; left out, the default model")
    parser.add_argument("--gemini", dest="llm", action="store_const", const="gemini:gemini-3.8-flash")
    parser.add_argument("--folder", default="", help="the documents to answer from; left out, the kettle shop's")
    parser.add_argument("--ports", nargs=2, type=int, default=[8080, 8081], metavar=("COORDINATOR", "KNOWLEDGE_BASE"))
    args = parser.parse_args()
    front, back = (f"http://127.0.0.1:{port}" for port in args.ports)
    os.environ.update(COORDINATOR_URL=front, KNOWLEDGE_BASE_URL=back, DOCUMENTS_FOLDER=args.folder)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that either way of stopping stops both

    with Crew(verbose=False) as customer:
        Remote("Coordinator", front, token=os.environ.get("MICROCREW_TOKEN"))
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        start(stack, "knowledge_base.py", args.ports[1], args.llm)
        coordinator = start(stack, "coordinator.py", args.ports[0], args.llm)
        try:
            for question in args.questions:
                print(f"> {question}\n{customer.run(question)}\n", flush=True)
        except RunError as error:
            sys.exit(str(error))
        if not args.questions:
            print(
                f"""Try: curl {front}/agent --json '{{"session_id": "1", "query": "Is shipping free?"}}'""", flush=True
            )
            coordinator.wait()


if __name__ == "__main__":
    main()
