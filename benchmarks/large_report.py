"""The report of a failed map, at three sizes: its bytes, the CPU that writes it, and how soon Chromium shows it.

`python benchmarks/large_report.py`. Needs Playwright and `chromium`.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from microcrew import Agent, Crew, Map, RunError
from microcrew.testing import Request, ScriptedLLM

SIZES = (300, 3000, 30_000)
OPENINGS = 5


def score(request: Request) -> str | Exception:
    """One item in a hundred fails."""
    return ValueError("no such company") if "07." in request.prompt else "A good lead. " * 20


def write(items: int, path: Path) -> float:
    """Returns the CPU of writing the report, as a share of the run's own."""
    with Crew(llm=ScriptedLLM(score), verbose=False) as crew, Map(over="leads"):
        Agent("Scorer", "You judge sales leads.", "Score {item.name}.")
    began = time.process_time()
    try:
        crew.run({"leads": [{"name": f"Company {n:03}", "city": "Oslo"} for n in range(items)]})
    except RunError as failure:
        ran = time.process_time()
        failure.result.report(path)
        return (time.process_time() - ran) / (ran - began)
    raise AssertionError("the run should have failed")


def seconds_to_open(browser: Browser, path: Path) -> float:
    """The CPU of the page's main thread, until the cause is on the screen."""
    with browser.new_page() as page:
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(path.as_uri())
        page.locator(".finding").first.wait_for()
        metrics = {metric["name"]: metric["value"] for metric in tools.send("Performance.getMetrics")["metrics"]}
        return metrics["TaskDuration"]


def main(folder: Path) -> None:
    paths = {items: folder / f"{items}.html" for items in SIZES}
    shares = {items: write(items, path) for items, path in paths.items()}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        for items, path in paths.items():
            opening = statistics.median(seconds_to_open(browser, path) for _ in range(OPENINGS))
            size = path.stat().st_size / 1e6
            print(f"{items:,} items: {size:.2f} MB, opens in {opening:.2f} s, writing takes {shares[items]:.2f} runs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
