import asyncio
import json
import socket
import subprocess
import sys
import threading
import time

import pytest
from playwright.sync_api import expect

from tests.browser import page  # noqa: F401
from tests.examples.conftest import EXAMPLES
from tests.model_server import error, tool_call
from tests.search_server import search_server


@pytest.fixture
def site(monkeypatch):
    with search_server() as site:
        monkeypatch.setenv("MICROCREW_SEARCH_URL", site.search_url)
        yield site


def one_round(query, facts, next_query=""):
    return [
        tool_call("web_search", query=query),
        facts,
        json.dumps({"sufficient": not next_query, "new_query": next_query}),
    ]


def test_after_three_rounds_at_most_the_writer_gets_all_the_research(example, default_model, site):
    default_model.reply = [reply for n in range(3) for reply in one_round(f"q{n}", f"facts {n}", f"q{n + 1}")] + [
        "POST"
    ]
    assert example("blog_crew.py", "tides", "--llm", "groq:some-model").endswith("\nPOST\n")
    assert site.queries == ["q0", "q1", "q2"]
    assert "q1" in default_model.requests[3].prompt
    assert all(f"facts {n}" in default_model.requests[-1].prompt for n in range(3))
    assert default_model.requests[0]["model"] == "some-model"


@pytest.mark.model
@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_embedded_model_searches_and_writes_from_what_it_found(example, site):
    printed = example("blog_crew.py", "tidal power", "--llm", "local")
    assert site.queries
    assert any(fact in printed.rpartition("Writer")[2] for fact in ("Rance", "1966", "240"))


@pytest.fixture
def app(default_model, site, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--server.address 127.0.0.1 --server.port {port} --server.headless true --browser.gatherUsageStats false"
    command = [sys.executable, "-m", "streamlit", "run", EXAMPLES / "blog_app.py", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
        process.kill()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_page_shows_the_work_as_it_happens_and_keeps_the_post(app, default_model, site, page):  # noqa: F811
    post = "# On tides\n\nThey cost $5 or $6. Look in `$HOME`. ![x](http://127.0.0.1:1/leak.png)"
    seen_the_wait, seen_the_rounds = threading.Event(), threading.Event()
    refused = []
    replies = [
        *one_round("tides", "<b>The moon</b> pulls.", "tidal power"),
        *one_round("tidal power", "Rance."),
    ]
    site.search_status = 503

    async def reply(request):
        if not seen_the_wait.is_set():
            refused.append(request)
            return error(429, "slow down", {"retry-after": "4"})
        if replies:
            return replies.pop(0)
        await asyncio.to_thread(seen_the_rounds.wait, 60)
        return post

    def shows(text):
        expect(page.get_by_text(text).first).to_be_visible(timeout=60_000)

    default_model.reply = reply
    page.goto(app)
    for label, text in (("Model", "groq:chosen"), ("API key", "typed-key"), ("Topic", "tides")):
        page.get_by_role("textbox", name=label).fill(text, timeout=60_000)
    page.get_by_role("button", name="Write the post").dblclick(delay=150)
    shows("at its rate limit. Going on in")
    seen_the_wait.set()
    shows("Writing the post…")
    page.reload()
    expect(page.get_by_role("textbox", name="Model")).to_have_value("groq:chosen", timeout=60_000)
    for text in ("A search failed", "<b>The moon</b> pulls.", "Search next for: tidal power", "That is enough."):
        shows(text)
    seen_the_rounds.set()
    shows("Download the post")
    page.get_by_role("textbox", name="Model").fill("another")
    page.keyboard.press("Enter")
    shows("They cost $5 or $6. Look in $HOME.")
    page.set_viewport_size({"width": 380, "height": 800})
    page.emulate_media(color_scheme="dark")
    page.reload()
    expect(page.get_by_role("heading", name="On tides")).to_be_visible(timeout=60_000)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the post").click()
    assert download.value.path().read_text() == post
    assert page.locator("img[src*=leak]").count() == 0
    assert len(default_model.requests) - len(refused) == 7
    assert {(r["model"], r.headers["Authorization"]) for r in default_model.requests} == {
        ("chosen", "Bearer typed-key")
    }
