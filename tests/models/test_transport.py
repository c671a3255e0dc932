"""Keys, proxies, certificates and the size limit, over aiohttp and through each SDK."""

import asyncio
import base64
import gzip
import json
import ssl
import traceback

import pytest
import trustme

from microcrew import Agent, Crew
from microcrew._models import transport as module
from tests.model_server import ModelServer, Raw, error, render


def everything_said(service):
    """The events, and every exception in the chain, whether a traceback would show it or not."""
    texts, todo = [repr(service.events)], [service.error]
    for raised in todo:
        texts += [repr(raised), *traceback.format_exception(raised)]
        todo += filter(None, {raised.__cause__, raised.__context__})
    return "\n".join(texts)


@pytest.mark.parametrize(
    "echo",
    [
        lambda key: error(401, f"Bad key {key}"),
        lambda key: error(500, "x" * 490 + key),
        lambda key: Raw(403, f"<html>{key}</html>"),
        lambda key: Raw(events=[{"error": key}]),
        lambda key: Raw(307, headers={"Location": f"/login?key={key}"}),
    ],
)
def test_a_key_that_is_echoed_appears_nowhere(transport, echo):
    llm = transport.llm(api_key="sk-very-secret-123\n")
    transport.run(lambda _: echo("sk-very-secret-123"), llm=llm)
    assert transport.requests[0].headers["Authorization"] == "Bearer sk-very-secret-123"
    assert "sk-very" not in everything_said(transport) + repr(llm)


def test_credentials_in_an_address_are_sent_and_appear_nowhere(transport):
    url = transport.server.url.replace("://", "://me:very%40secret@") + "?token=very-hidden"
    llm = transport.llm(base_url=url, api_key=None)
    transport.run(error(500, "very@secret and very-hidden are wrong"), *[Raw(broken=True)] * 6, llm=llm)
    assert transport.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:very@secret').decode()}"
    assert transport.requests[0].query == {"token": "very-hidden"}
    said = everything_said(transport) + llm.identity()
    assert "secret" not in said and "hidden" not in said


def test_a_server_at_a_base_url_gets_no_key_from_the_environment(transport, monkeypatch):
    for name in ("GROQ_API_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "from-the-environment")
    assert transport.run(llm=transport.llm(api_key=None)).output == "ok"
    assert "from-the-environment" not in str(transport.requests[0].headers)


def test_a_redirect_is_named_and_not_followed(transport):
    with ModelServer() as other:
        assert other.url in transport.run(Raw(307, headers={"Location": other.url})).error
    assert not other.requests


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("packed", [False, True])
def test_a_reply_past_the_limit_is_refused(transport, monkeypatch, status, packed):
    monkeypatch.setattr(module, "MAX_REPLY", 2**20)
    body = b" " * 2**21
    reply = Raw(status, gzip.compress(body), {"Content-Encoding": "gzip"}) if packed else Raw(status, body)
    assert "more than 1 MiB" in transport.run(reply).error
    assert len(transport.requests) == 1


def test_a_stream_past_the_limit_is_refused(streaming, monkeypatch):
    monkeypatch.setattr(module, "MAX_REPLY", 2**20)
    assert (
        "more than 1 MiB" in streaming.run(Raw(events=[{"choices": [{"delta": {"content": "x" * 2**16}}]}] * 20)).error
    )


def test_a_compressed_reply_is_read(transport):
    def packed(body):
        return Raw(200, gzip.compress(json.dumps(render("Hi", body).body).encode()), {"Content-Encoding": "gzip"})

    assert transport.run(packed).output == "Hi"


@pytest.fixture
def proxy(monkeypatch):
    for name in module.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with ModelServer("From the proxy") as server:
        monkeypatch.setenv("HTTP_PROXY", server.root.replace("://", "://me:secret@"))
        yield server


def test_the_proxy_variables_are_honoured_at_each_run(transport, proxy, monkeypatch):
    assert transport.run("Direct").output == "From the proxy"
    assert proxy.requests[0].headers["Proxy-Authorization"].startswith("Basic ")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert transport.run("Direct").output == "Direct"


def test_a_model_on_this_machine_is_never_proxied(at, proxy, monkeypatch):
    service = at("ollama")
    assert service.run("Direct").output == "Direct"
    monkeypatch.setattr("microcrew._models.local.start", lambda model: (service.server.url, "key"))
    assert service.run("Direct", llm="local").output == "Direct"


def test_a_certificate_is_trusted_only_by_a_known_root_or_ssl_cert_file(transport, monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with ModelServer(ssl=context) as secure:
        llm = transport.llm(base_url=secure.url)
        assert "SSL_CERT_FILE" in transport.run(llm=llm).error and not transport.of("retrying")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert transport.run(llm=llm).output == "ok"


def test_more_requests_than_a_default_pool_holds_are_in_flight_at_once(transport):
    barrier = asyncio.Barrier(110)

    async def together(_):
        await barrier.wait()

    transport.server.reply = together
    with Crew(llm=transport.llm(timeout=30), max_concurrency=110, verbose=False) as crew:
        for n in range(110):
            Agent(f"A{n}", "You help.", "Do it.")
    assert asyncio.run(crew.arun()).usage.requests == 110
