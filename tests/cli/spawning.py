import subprocess
import sys


def spawn(*argv):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "microcrew", *argv], text=True, **pipes)
