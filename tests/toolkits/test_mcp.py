import asyncio
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from microcrew import Agent, ConfigError, Crew, ToolError
from microcrew._attachments import Attachment
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import MCP
from tests.documents import pdf

SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
STDIO = [*SERVER, "stdio"]


def named(toolkit):
    return {each.name: each for each in toolkit.tools}


def alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


@pytest.fixture(scope="module")
def url():
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        subprocess.Popen([*SERVER, str(port.fileno())], pass_fds=[port.fileno()]) as process,
    ):
        yield f"http://127.0.0.1:{port.getsockname()[1]}/mcp"
        process.kill()


@pytest.fixture(scope="module", params=["stdio", "http"])
def tools(request, url):
    with MCP(shlex.join(STDIO) if request.param == "stdio" else url) as toolkit:
        yield named(toolkit)


def test_every_page_of_tools_is_offered_with_its_schema(tools):
    assert len(tools) == 15
    assert (tools["add"].description, tools["add"].parameters["required"]) == ("Add two numbers.", ["a", "b"])
    assert tools["add"].run(a=2, b="3") == "5"


def test_an_error_result_reaches_the_model_as_a_failure(tools):
    with Crew(llm=ScriptedLLM([call("refuse"), "Sorry."]), verbose=False) as crew:
        Agent("Buyer", "", "Buy.", tools=tools["refuse"])
    assert crew.run()["Buyer"].tool_calls[0].failed
    assert "The shop is closed" in crew.llm.requests[1].messages[-1].content


def test_names_that_services_refuse_become_valid_and_stay_apart(tools):
    odd = {each.run() for name, each in tools.items() if name.startswith(("shop", "xxx"))}
    assert odd == {"shop.list", "shop_list", "shop/list", "x" * 80}


def test_a_picture_becomes_an_attachment_and_a_damaged_one_is_named(tools):
    text, picture = tools["picture"].run()
    assert (text, picture.media_type) == ("A dot:", "image/png")
    assert tools["picture"].run(damaged=True).startswith("A dot:\n[image: image/png, left out. ")


def test_a_pdf_becomes_an_attachment_and_other_files_are_named_but_never_spelled_out(tools, tmp_path):
    (path := tmp_path / "file").write_bytes(pdf("Invoice 17"))
    named = '{"blob": "[resource: shop://file]"}'
    assert tools["file"].run(path=str(path), kind="application/pdf") == [named, Attachment(path)]
    assert tools["file"].run(path=str(path), kind="audio/wav") == f"[resource: shop://file]\n{named}"


def test_structured_content_is_given_beside_the_text_but_not_twice(tools):
    assert tools["orders"].run(text="2 orders found") == '2 orders found\n{"orders": ["A-17", "B-4"]}'
    assert tools["orders"].run(text='{ "orders":["A-17","B-4"] }') == '{ "orders":["A-17","B-4"] }'
    assert tools["names"].run() == "Ada\n7"


def test_calls_come_from_any_event_loop_and_many_at_once(tools):
    async def many():
        return await asyncio.gather(*(tools["add"](a=n, b=n) for n in range(10)))

    assert asyncio.run(many()) == asyncio.run(many()) == [str(2 * n) for n in range(10)]


def test_a_call_that_hangs_times_out_and_the_next_one_works(tools):
    tools["hang"].timeout = 0.2
    assert "no result within 0.2 s" in asyncio.run(tools["hang"].attempt({})).text
    assert tools["add"].run(a=1, b=1) == "2"


def test_a_command_gets_only_the_variables_named_and_ends_on_close(monkeypatch):
    from mcp import StdioServerParameters

    monkeypatch.setenv("GROQ_API_KEY", "provider-key")
    monkeypatch.setenv("SHOP_KEY", "the-shop-key")
    target = StdioServerParameters(command=STDIO[0], args=STDIO[1:], env={"MODE": "test"})
    with MCP(target, env=["SHOP_KEY"]) as toolkit:
        tools = named(toolkit)
        seen = [tools["variable"].run(name=name) for name in ("GROQ_API_KEY", "SHOP_KEY", "MODE")]
        assert seen == ["unset", "the-shop-key", "test"]
        with pytest.raises(ToolError, match=r"closed to \*\*\*"):
            tools["refuse"].run()
        assert alive(pid := tools["pid"].run())
    assert not alive(pid)


def test_a_token_and_a_prefix_are_settings(url, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "sesame\n")
    with MCP(url, token_env="SHOP_TOKEN", prefix="shop_") as toolkit:
        assert named(toolkit)["shop_authorization"].run() == "Bearer sesame"


@pytest.mark.parametrize("approved", [False, True])
@pytest.mark.parametrize("reach", [lambda kit: kit, lambda kit: named(kit)["add"]])
def test_with_approve_a_person_is_asked_however_the_tool_is_given(url, reach, approved):
    asked = []
    llm = ScriptedLLM([call("add", a=20, b=22), lambda request: request.messages[-1].content])
    with MCP(url, approve=True) as toolkit:
        with Crew(llm=llm, verbose=False, on_question=lambda question: asked.append(question) or approved) as crew:
            Agent("Adder", "You add.", "Add them.", tools=reach(toolkit))
        assert (crew.run().output == "42") == approved
    assert len(asked) == 1


@pytest.mark.slow
def test_a_server_that_dies_fails_that_call_and_is_started_again():
    with MCP(STDIO) as toolkit:
        with pytest.raises(ToolError, match="MCP server .* failed"):
            named(toolkit)["crash"].run()
        assert named(toolkit)["add"].run(a=1, b=2) == "3"


@pytest.mark.slow
def test_a_server_ends_quietly_with_a_program_that_never_closed_it():
    code = f"from microcrew.toolkits import MCP; print(next(t for t in MCP({STDIO}).tools if t.name == 'pid').run())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not alive(done.stdout)
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("no-such-program --key hunter2", "No such file"),
        ([sys.executable, "-c", "exit('the config is missing')"], "the config is missing"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], "no answer within 1 s"),
        ("server 'unclosed", "command line"),
        ("", "takes a URL"),
    ],
)
def test_a_command_that_gives_no_server_says_why(target, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        MCP(target, start_timeout=1 if "answer" in cause else 30).tools
    assert "hunter2" not in str(caught.value)


def test_an_address_where_nothing_listens_is_named_without_its_key():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="Can't connect to the MCP server 127.0.0.1") as caught:
            MCP(f"http://127.0.0.1:{closed.getsockname()[1]}/mcp?key=hunter2").tools
    assert "hunter2" not in str(caught.value)


def test_a_servers_picture_reaches_the_model(url):
    llm = ScriptedLLM([call("picture"), "Red."])
    with MCP(url) as toolkit:
        Agent("Viewer", "You look.", "Which colour?", tools=toolkit, llm=llm).run(verbose=False)
    shown = llm.requests[-1].messages[-1]
    assert [each.media_type for each in shown.attachments] == ["image/png"]
    assert "A dot:" in shown.content and "base64" not in shown.content


def test_an_agent_uses_a_servers_tools(url):
    llm = ScriptedLLM([call("add", a=20, b=22), lambda request: request.messages[-1].content])
    with MCP(url) as toolkit:
        assert Agent("Adder", "You add.", "Add them.", tools=toolkit, llm=llm).run(verbose=False) == "42"
