import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serve.serving import eventually, process, say

SERVER = """
import pathlib, time
from microcrew import Crew, step
from microcrew.serve import serve, service

service.GRACE = 0.5

with Crew(store="runs.db") as crew:
    @step
    def pay(*, message):
        with open("paid", "a") as file:
            file.write(message)

    @step
    def ship():
        pathlib.Path("shipping").touch()
        while not pathlib.Path("open").exists():
            time.sleep(0.01)
        return "shipped"

    pay >> ship

serve(crew, port=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_run_that_a_stop_cuts_short_goes_on_after_the_restart(tmp_path, stop):
    with process("-c", SERVER, cwd=tmp_path) as (child, http), ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.post, "/agent", json={"session_id": "s", "query": "order"})
        eventually((tmp_path / "shipping").exists)
        child.send_signal(stop)
        child.wait()
        if stop != signal.SIGKILL:
            assert (child.returncode, child.stderr.read(), waiting.result().status_code) == (0, "", 503)
    (tmp_path / "open").touch()
    with process("-c", SERVER, cwd=tmp_path) as (child, http):
        assert say(http, "order") == "shipped"
    assert (tmp_path / "paid").read_text() == "order"
