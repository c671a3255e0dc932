import gzip
import sys
import time
from contextlib import suppress

import pytest

from microcrew import ConfigError, ToolError
from microcrew.toolkits import Web
from tests.search_server import PAGES, search_server


@pytest.fixture
def site():
    with search_server() as site:
        yield site


def fetch(url, **settings):
    return Web(**{"allow_private": ["127.0.0.1"]} | settings).fetch_page.run(url=url)


def test_a_search_leads_to_a_page_without_its_menus_and_scripts(site):
    title, url, _ = Web(search_url=site.search_url, max_results=1).web_search("bees & q=honey").splitlines()
    assert site.queries == ["bees & q=honey"]
    assert fetch(url) == f"How bees dance\n{PAGES[title]}"


def test_the_environment_can_name_the_search_server(site, monkeypatch):
    monkeypatch.setenv("MICROCREW_SEARCH_URL", site.search_url)
    assert Web().web_search("tidal power").startswith("Tidal power\n")


@pytest.mark.parametrize("through_ddgs", [False, True])
def test_a_search_that_is_refused_says_what_to_try(site, monkeypatch, through_ddgs):
    from ddgs.engines import ENGINES, duckduckgo

    local = type("Local", (duckduckgo.Duckduckgo,), {"search_url": site.search_url})
    monkeypatch.setitem(ENGINES, "text", {"duckduckgo": local})
    web = Web(search_url=None if through_ddgs else site.search_url, max_results=2)
    assert web.web_search("tides").count(site.url) == 2
    site.search_status = 429
    with pytest.raises(ToolError, match="try later"):
        web.web_search("tides")


PRIVATE = """127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1
255.255.255.255 :: ::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
2002:a00:1::"""


def test_the_address_check_allows_public_addresses_and_those_listed():
    web, listed = Web(), Web(allow_private=["10.0.0.0/8"])
    assert [address for address in PRIVATE.split() if web.allows(address)] == []
    assert all(map(web.allows, ["93.184.216.34", "2606:2800::1", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34"]))
    assert (listed.allows("10.1.2.3"), listed.allows("192.168.1.1")) == (True, False)
    with pytest.raises(ConfigError, match="allow_private"):
        Web(allow_private=["intranet"])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]"])
def test_a_loopback_server_is_refused_under_any_name(site, host):
    with pytest.raises(ToolError, match="private address"):
        fetch(f"http://{host}:{site.server_port}/page/1", allow_private=False)
    assert site.fetched == []


def test_a_redirect_is_followed_only_to_an_allowed_address(site):
    with search_server(host="127.0.0.2") as inner:
        site.routes["/go"] = lambda request: request.reply(status=302, Location=f"{inner.url}/page/1")
        with pytest.raises(ToolError, match="127.0.0.2 is a private address"):
            fetch(f"{site.url}/go")
        assert inner.fetched == []
        assert "gravity" in fetch(f"{site.url}/go", allow_private=True)


def test_only_http_is_fetched_even_after_a_redirect(site, tmp_path):
    (file := tmp_path / "a.txt").write_text("secret")
    site.routes["/go"] = lambda request: request.reply(status=302, Location=file.as_uri())
    for url in (file.as_uri(), f"{site.url}/go"):
        with pytest.raises(ToolError, match="http"):
            fetch(url)


def drip(request):
    with suppress(OSError):
        request.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n")
        while request.wfile.write(b"."):
            time.sleep(0.05)


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        (lambda request: request.reply("x" * 2000), "limit of 1,000 bytes"),
        (lambda request: request.reply(gzip.compress(b"x" * 100_000), Content_Encoding="gzip"), "limit of 1,000 bytes"),
        (lambda request: request.reply("%PDF", kind="application/pdf"), "application/pdf, not text"),
        (lambda request: request.reply("Gone", 410), "answered 410"),
        (lambda request: request.reply(status=302, Location="/odd"), "TooManyRedirects"),
        (lambda request: request.reply("<html><script>app()</script></html>"), "no readable text"),
        (drip, "within 0.5 s"),
    ],
)
def test_a_page_that_cannot_be_read_names_the_cause(site, route, cause):
    site.routes["/odd"] = route
    with pytest.raises(ToolError, match=cause):
        fetch(f"{site.url}/odd", max_bytes=1000, timeout=0.5 if route is drip else 20)


@pytest.mark.parametrize("kind", ["text/html; charset=windows-1252", "text/html"])
def test_a_page_is_read_in_the_encoding_that_it_declares(site, kind):
    text = "Das Café an der Straße öffnet täglich, und ein Stück Kuchen kostet 3 €."
    page = f'<html><head><meta charset="windows-1252"></head><body><p>{text}</p></body></html>'
    site.routes["/old"] = lambda request: request.reply(page.encode("cp1252"), kind=kind)
    assert fetch(f"{site.url}/old") == text


@pytest.mark.parametrize("where", ["header", "meta", "plain"])
@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [("windows-874", "cp874", "สวัสดีชาวโลก"), ("gb2312", "gbk", "陶喆今天收到一封信"), ("utf8mb4", "utf-8", "Café 🌊")],
)
def test_a_charset_label_means_what_it_means_to_a_browser(site, where, label, codec, text):
    body, kind = {
        "header": (f"<html><body><p>{text}</p></body></html>", f"text/html; charset={label}"),
        "meta": (f"<html><meta charset={label}><body><p>{text}</p></body></html>", "text/html; charset=unheard-of"),
        "plain": (text, f"text/plain; charset={label}"),
    }[where]
    site.routes["/page"] = lambda request: request.reply(body.encode(codec), kind=kind)
    assert fetch(f"{site.url}/page") == text


@pytest.mark.parametrize("headers", [{"Link": "x" * 34_000}, {f"X_{number}": "x" for number in range(200)}])
def test_a_page_with_large_or_many_headers_is_read(site, headers):
    site.routes["/page"] = lambda request: request.reply("Prices", kind="text/plain", **headers)
    assert fetch(f"{site.url}/page") == "Prices"


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ddgs", None)
    with pytest.raises(ConfigError, match=r"microcrew\[web\]"):
        Web()
