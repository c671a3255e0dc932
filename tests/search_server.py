"""A search engine and the pages that it finds, on loopback.

    with search_server({"Tides": "The moon pulls the sea."}) as site:
        web = Web(search_url=site.search_url, allow_private=True)

A `Web()` that a test can't reach, such as one in another process, reads MICROCREW_SEARCH_URL.
"""

import re
import threading
from contextlib import contextmanager
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

PAGES = {
    "Why the sea has tides": "The moon's gravity pulls the sea into two bulges, so most coasts have two tides a day.",
    "Tidal power": "The Rance station in France has made electricity from tides since 1966. It gives 240 megawatts.",
    "How bees dance": "A honey bee's waggle dance tells the hive the direction and the distance of flowers.",
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        """Answers as DuckDuckGo's HTML page does: every page, those with most of the query's words first."""
        site = self.server
        query = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["q"][0]
        site.queries.append(query)
        words = set(re.findall(r"\w+", query.lower()))
        found = sorted(site.pages, key=lambda t: -len(words & set(re.findall(r"\w+", f"{t} {site.pages[t]}".lower()))))
        hits = (
            f'<div class="result__body"><h2>{escape(title)}</h2>'
            f'<a href="{site.address_of(title)}">{escape(site.pages[title][:300])}</a></div>'
            for title in found
        )
        self.reply(f"<html><body>{''.join(hits)}</body></html>", site.search_status)

    def do_GET(self):
        site = self.server
        site.fetched.append(self.path)
        if self.path in site.routes:
            return site.routes[self.path](self)
        for title, text in site.pages.items():
            if site.address_of(title) == site.url + self.path:
                return self.reply(
                    f"<html><head><title>{escape(title)}</title><script>track()</script></head><body>"
                    f"<nav><a href='/'>Site menu</a></nav><article><h1>{escape(title)}</h1><p>{escape(text)}</p>"
                    "</article></body></html>"
                )
        return self.reply("Not found", 404)

    def reply(self, body="", status=200, kind="text/html; charset=utf-8", **headers):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content_Type": kind, "Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """`queries` and `fetched` record what was asked for. `routes` maps a path to a function of the handler."""

    def __init__(self, pages, host):
        super().__init__((host, 0), Handler)
        self.pages, self.routes, self.queries, self.fetched, self.search_status = dict(pages), {}, [], [], 200
        self.url = f"http://{host}:{self.server_port}"
        self.search_url = f"{self.url}/search"

    def address_of(self, title):
        return f"{self.url}/page/{list(self.pages).index(title) + 1}"


@contextmanager
def search_server(pages=PAGES, host="127.0.0.1"):
    """Serves `pages`, a dict of texts by title."""
    with Site(pages, host) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
