"""A headless Chromium for tests: `from tests.browser import page`."""

import pytest
from playwright.sync_api import sync_playwright

# No updates or other background traffic, and no name resolves but the loopback's.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page(program):
    """A browser of its own for each test: while Playwright is open, its event loop occupies the thread."""
    executable = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE)
        yield browser.new_page(viewport={"width": 1200, "height": 900})
        browser.close()
