import json

import pytest
from fastapi.testclient import TestClient

from microcrew import ConfigError, __version__
from microcrew.serve import create_app
from microcrew.serve import serve as serve_forever
from tests.serve.serving import crew_of, listening, recall, served

HI = {"session_id": "s", "query": "hi"}
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def http():
    with served(create_app(crew_of(lambda request: request.messages[-1].content))) as http:
        yield http


def test_a_token_is_required_everywhere_but_for_health_and_docs(serve, monkeypatch):
    monkeypatch.setenv("MICROCREW_TOKEN", "secret\n")
    crew = crew_of(recall)
    http = serve(crew)
    for wrong in (b"", b"Bearer", b"Bearer secre", b"Basic secret", "Bearer é".encode()):
        assert http.post("/agent", json=HI, headers={"Authorization": wrong}).status_code == 401
    routes = [
        (method, path) for path, methods in http.get("/openapi.json").json()["paths"].items() for method in methods
    ]
    assert [path for method, path in routes if http.request(method, path, json=HI).status_code != 401] == ["/health"]
    assert [http.get(path).status_code for path in ("/health", "/docs")] == [200, 200]
    assert "secret" not in http.get("/openapi.json").text and not crew.llm.requests
    right = {"Authorization": "bearer secret", "Host": "crew.example", "Origin": "https://chat.example"}
    reply = http.post("/agent", json=HI, headers=right)
    assert reply.json()["response"] == "hi" and reply.headers["access-control-allow-origin"] == "*"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "page.example:80", "Origin": "http://page.example:80"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Microcrew-Hops": "-1"}, 400),
        ({"Microcrew-Hops": "6"}, 508),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:8080", "Content-Type": "application/json; charset=utf-8"}, 200),
    ],
)
def test_with_no_token_only_this_machines_own_programs_and_pages_are_served(http, headers, status):
    assert http.post("/agent", json=HI, headers=headers).status_code == status


def test_with_no_token_a_mounted_app_refuses_what_arrives_on_another_address():
    in_process = TestClient(create_app(crew_of(recall)), base_url="http://192.0.2.1")
    assert in_process.post("/agent", json=HI, headers={"Host": "localhost"}).status_code == 403


def test_another_address_needs_a_token_and_a_taken_port_is_named():
    with pytest.raises(ConfigError, match="MICROCREW_TOKEN"):
        serve_forever(crew_of(recall), host="0.0.0.0", port=0)
    listener, _ = listening()
    with listener, pytest.raises(ConfigError, match="Can't listen"):
        serve_forever(crew_of(recall), port=listener.getsockname()[1])


def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_its_length(http):
    fits = json.dumps(HI).encode().ljust(2**20)
    assert http.post("/agent", content=fits, headers=JSON).status_code == 200
    assert http.post("/agent", content=fits + b" ", headers=JSON).status_code == 413
    assert http.post("/agent", content=iter([fits, b" "]), headers=JSON).status_code == 413


@pytest.mark.parametrize("path", ["/agent", "/invoke", "/runs", "/v1/chat/completions"])
def test_a_bad_body_gets_a_message_and_no_crash(http, path):
    deep = b'{"inputs": {"message": %s}}' % (b"[" * 600 + b"]" * 600)
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, deep, b'{"query": "", "\\ud83d": 1}', b'{"query": [1]}'):
        reply = http.post(path, content=body, headers=JSON)
        assert reply.status_code in (400, 422) and reply.json()["error"]["message"], body[:20]


def test_text_arrives_as_it_was_sent(http):
    text = 'naïve {message} "🙂"\r\n\x00'
    body = json.dumps({"query": text}, ensure_ascii=False).encode("utf-8-sig")
    assert http.post("/agent", content=body, headers=JSON).json()["response"] == text
    assert http.post("/agent", content=b'{"query": "cut \\ud83d"}', headers=JSON).json()["response"] == "cut \ufffd"


def test_the_api_has_the_packages_version_and_the_card_follows_a_proxy_with_tls(serve):
    http = serve(crew_of(recall))
    assert http.get("/openapi.json").json()["info"]["version"] == __version__
    card = http.get("/.well-known/agent-card.json", headers={"Forwarded": "proto=https"}).json()
    assert card["supportedInterfaces"][0]["url"].startswith("https://")
