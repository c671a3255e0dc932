"""A real Ollama on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager


@contextmanager
def ollama_server(ollama, folder, modelfiles):
    """Gives the address of a server that has a model for each Modelfile. The folder is deleted afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(folder), "OLLAMA_MODELS": str(folder)}
    env = os.environ | settings | {"GOMP_SPINCOUNT": "1000"}  # else one busy core slows the model tenfold
    with (folder / "log").open("w") as log, subprocess.Popen([ollama, "serve"], env=env, stderr=log) as server:
        try:
            while subprocess.run([ollama, "list"], env=env, capture_output=True).returncode:
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            for name, modelfile in modelfiles.items():
                (folder / "Modelfile").write_text(modelfile)
                subprocess.run([ollama, "create", name], env=env, cwd=folder, check=True, capture_output=True)
            yield address
        finally:
            server.terminate()
    shutil.rmtree(folder)  # it holds a copy of the weights
