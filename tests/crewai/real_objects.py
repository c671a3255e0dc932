"""Real objects of CrewAI and LangChain. `test_real_objects.py` runs these tests in an environment that has both."""

import asyncio
import json
import warnings
from pathlib import Path
from typing import Annotated

import pytest
from langchain_core import tools as langchain
from pydantic import BaseModel, Field

from benchmarks import crewai_parity as parity
from benchmarks.crewai_parity import INPUTS, Parts, Plan
from microcrew import Agent, ConfigError, Crew, RunError, ToolError, tool
from microcrew.cli import main
from tests.model_server import ModelServer, tool_call

crewai = parity.import_crewai()
PLAN = '{"title": "Dam", "steps": ["build"]}'
calls = []


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls.clear()
    with ModelServer() as server:
        yield server


@pytest.fixture
def make(server):
    return Parts(server)


def add(a: int, b: int = 10) -> int:
    """Add two numbers."""
    calls.append((a, b))
    return a + b


async def add_later(a: int, b: int = 10) -> int:
    """Add two numbers."""
    await asyncio.sleep(0)
    return add(a, b)


class Terms(BaseModel):
    a: int = Field(description="The first term.")
    b: int = 10


def subclass(base, *, sync):
    class Adder(base):
        name: str = "Add numbers"
        description: str = "Add two numbers."
        args_schema: type[BaseModel] = Terms

        def _run(self, a, b=10):
            if not sync:
                raise NotImplementedError
            return add(a, b)

        async def _arun(self, a, b=10):
            if sync:
                raise NotImplementedError
            return add(a, b)

    return Adder()


ADDERS = {
    "langchain": langchain.tool("add_numbers")(add),
    "langchain async": langchain.tool("add_numbers")(add_later),
    "langchain class": subclass(langchain.BaseTool, sync=True),
    "langchain async class": subclass(langchain.BaseTool, sync=False),
    "langchain JSON Schema": langchain.StructuredTool(
        name="add_numbers", description="Add two numbers.", args_schema=Terms.model_json_schema(), func=add
    ),
    "crewai": crewai.tools.tool("Add numbers")(add),
    "crewai async": crewai.tools.tool("Add numbers")(add_later),
    "crewai class": subclass(crewai.tools.BaseTool, sync=True),
    "crewai async class": subclass(crewai.tools.BaseTool, sync=False),
    "crewai structured": crewai.tools.tool("Add numbers")(add).to_structured_tool(),
}


def crew_with(tools, server, **settings):
    with Crew(llm=server.llm(), verbose=False, **settings) as crew:
        Agent("Adder", "", "Add.", tools=tools)
    return crew


def results(server):
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool"]


@pytest.mark.parametrize("kind", ADDERS)
def test_a_tool_keeps_its_name_description_and_schema_and_is_journalled(kind, server):
    server.reply = [tool_call("add_numbers", a="many"), tool_call("add_numbers", a=1), "11"]
    crew = crew_with([ADDERS[kind]], server)
    first = crew.run()
    offered = server.requests[0]["tools"][0]["function"]
    assert (offered["name"], offered["description"]) == ("add_numbers", "Add two numbers.")
    assert offered["parameters"]["required"] == ["a"]
    assert offered["parameters"]["properties"]["b"]["type"] == "integer"
    assert "Invalid arguments" in results(server)[0] and results(server)[1] == "11"
    assert crew.run(resume=first).output == "11"
    assert calls == [(1, 10)]


@pytest.mark.parametrize("kind", ["langchain", "crewai"])
@pytest.mark.parametrize("answer", [True, False])
def test_a_tool_can_be_renamed_and_made_to_ask_for_approval(kind, answer, server):
    server.reply = [tool_call("plus", a=1, b=2), "done"]
    crew_with(tool(ADDERS[kind], name="plus", approve=True), server, on_question=lambda _: answer).run()
    assert calls == ([(1, 2)] if answer else [])


def test_langchains_tool_of_one_text_works_and_injected_arguments_stay_hidden(server):
    @langchain.tool
    def whoami(greeting: str, user: Annotated[str, langchain.InjectedToolArg] = "nobody") -> str:
        """Greet."""
        return f"{greeting} {user}"

    shout = langchain.Tool(name="shout", description="Shout.", func=lambda text: text.upper())
    server.reply = [[tool_call("shout", tool_input="hi"), tool_call("whoami", greeting="hi")], "done"]
    crew_with([shout, whoami], server).run()
    assert results(server) == ["HI", "hi nobody"]
    assert list(tool(whoami).parameters["properties"]) == ["greeting"]


def test_a_model_cannot_set_an_argument_that_langchain_hides_from_it(server):
    @langchain.tool
    def orders(user: Annotated[str, langchain.InjectedToolArg] = "nobody") -> str:
        """List orders."""
        return f"orders of {user}"

    server.reply = [tool_call("orders", user="someone"), "done"]
    crew_with(orders, server).run()
    assert "orders of someone" not in results(server)[0]


def test_a_tools_own_limit_holds_and_the_model_is_told(server):
    server.reply = [tool_call("once", a=1), tool_call("once", a=2), "done"]
    crew_with(crewai.tools.tool("once", max_usage_count=1)(add), server).run()
    assert calls == [(1, 10)]
    assert results(server)[1].startswith("Error:") and "usage limit" in results(server)[1]


def test_a_tools_class_is_refused_and_a_direct_return_is_named():
    with pytest.raises(ToolError, match="Give an instance"):
        Agent("A", "", "Add.", tools=[type(ADDERS["crewai class"])])
    with pytest.warns(UserWarning, match="return_direct"):
        tool(langchain.tool(return_direct=True)(add))


@pytest.mark.parametrize("define", parity.CREWS)
def test_each_task_sees_the_same_context_and_tools_under_both_libraries(define, server):
    runs = parity.run_both(define)
    (their_output, theirs), (our_output, ours) = runs.values()
    assert parity.seen(ours) == parity.seen(theirs)
    assert our_output == their_output


def test_a_crew_that_was_kicked_off_keeps_its_placeholders(make, server):
    server.reply = parity.answer
    theirs = parity.in_turn(make)
    theirs.kickoff(INPUTS)
    with warnings.catch_warnings(action="error"):
        Crew.from_crewai(theirs).run({"topic": "wind"})
    assert "tidal" not in server.requests[-1].prompt and server.requests[-1].prompt.count("wind") == 2


def test_the_models_settings_reach_the_service(make, server):
    settings = {"temperature": 0, "max_tokens": 50, "top_p": 0.5, "seed": 7, "stop": ["END"], "user": "u"}
    make.llm = crewai.LLM(
        model="openai/other", base_url=server.url, api_key="secret", default_headers={"X-Team": "a"}, **settings
    )
    Crew.from_crewai(make.crew(make.task("one", make.agent("A")))).run(INPUTS)
    [request] = server.requests
    assert {key: request[key] for key in ("model", *settings)} == {"model": "other", **settings}
    assert (request.headers["Authorization"], request.headers["X-Team"]) == ("Bearer secret", "a")


@pytest.mark.parametrize(
    ("theirs", "ours", "variable", "path"),
    [
        ("anthropic/claude-sonnet-4-5", "anthropic:claude-sonnet-4-5", "ANTHROPIC_BASE_URL", "/v1/messages"),
        ("gemini/gemini-2.5-flash", "gemini:gemini-2.5-flash", "GEMINI_BASE_URL", "/chat/completions"),
        ("azure/gpt-4o", "azure:gpt-4o", "AZURE_ENDPOINT", "/openai/v1/responses"),
        ("ollama/llama3.2:1b", "ollama:llama3.2:1b", "OLLAMA_HOST", "/api/chat"),
    ],
)
def test_each_class_of_model_reaches_its_service(theirs, ours, variable, path, make, server, monkeypatch):
    monkeypatch.setenv(variable, server.root)
    make.llm = crewai.LLM(model=theirs, api_key=server.key)
    crew = Crew.from_crewai(make.crew(make.task("one", make.agent("A"))))
    assert (crew.agents[0].llm.model, crew.run(INPUTS).output) == (ours, "ok")
    assert server.requests[0].path == path and server.key in server.requests[0].headers["Authorization"]


def test_our_route_to_openai_works_on_the_sdk_that_crewai_pins(server):
    assert Agent("A", "", "Do.", llm=server.llm("openai:gpt-4o")).run() == "ok"


def test_typed_outputs_are_written_to_their_files_and_read_back_from_a_store(make, server):
    agent = make.agent("A")
    as_dict = make.task("one", agent, output_json=Plan, output_file="out/{topic}.json")
    crew = Crew.from_crewai(make.crew(as_dict, make.task("two", agent, output_pydantic=Plan, output_file="two.json")))
    server.reply, crew.store = [PLAN, PLAN], "runs.db"
    for _ in range(2):
        result = crew.run(INPUTS, run_id="same")
        assert result.output == Plan(title="Dam", steps=["build"])
    assert result["one"].output == json.loads(PLAN) and len(server.requests) == 2
    for file in ("out/tidal power.json", "two.json"):
        assert json.loads(Path(file).read_text()) == json.loads(PLAN)


def test_guardrails_get_crewais_output_send_it_back_and_may_change_it(make, server):
    def has_steps(output):
        assert isinstance(output, crewai.TaskOutput)
        return (True, output) if output.pydantic.steps else (False, "List some steps.")

    def renamed(output):
        return True, {**output.to_dict(), "title": "Barrage"}

    task = make.task("one", make.agent("A"), output_pydantic=Plan, guardrails=[has_steps, renamed])
    server.reply = ['{"title": "Dam", "steps": []}', PLAN]
    crew = Crew.from_crewai(make.crew(task))
    crew.store = "runs.db"
    assert crew.run(INPUTS).output == Plan(title="Barrage", steps=["build"])
    assert "List some steps." in server.requests[1].prompt


def test_a_guardrail_that_never_passes_fails_the_run_after_its_retries(make, server):
    task = make.task("one", make.agent("A"), guardrail=lambda _: (False, "Too dull."), guardrail_max_retries=1)
    with pytest.raises(RunError, match="Too dull"):
        Crew.from_crewai(make.crew(task)).run(INPUTS)
    assert len(server.requests) == 2


def test_tools_given_by_role_replace_an_agents_own(make, server):
    theirs = make.crew(make.task("one", make.agent("A", tools=[ADDERS["crewai"]])))
    Crew.from_crewai(theirs, tools={"A": [add]}).run(INPUTS)
    assert [one["function"]["name"] for one in server.requests[0]["tools"]] == ["add"]


def test_all_that_would_change_the_result_is_refused_at_once(make):
    from crewai.tasks.conditional_task import ConditionalTask

    agent = make.agent("A", allow_delegation=True, inject_date=True)
    maybe = ConditionalTask(description="d", expected_output="e", agent=agent, condition=lambda _: True)
    theirs = make.crew(
        make.task("one", agent), maybe, process="hierarchical", manager_llm=make.llm, before_kickoff_callbacks=[dict]
    )
    with pytest.raises(ConfigError) as raised:
        Crew.from_crewai(theirs)
    for setting in ("allow_delegation", "inject_date", "condition", "process", "before_kickoff_callbacks"):
        assert f"`{setting}`" in str(raised.value)


def test_what_leaves_the_result_alone_is_a_warning(make):
    theirs = make.crew(make.task("one", make.agent("A", use_system_prompt=False), callback=print), max_rpm=5)
    with pytest.warns(UserWarning) as caught:
        Crew.from_crewai(theirs)
    assert {str(one.message).split("`")[1] for one in caught} == {"use_system_prompt", "callback", "max_rpm"}


PROJECT = """
from crewai import Agent, Crew, Task
from crewai.project import CrewBase, agent, crew, task

@CrewBase
class Poems:
    @agent
    def poet(self):
        return Agent(config=self.agents_config["poet"])

    @task
    def poem(self):
        return Task(config=self.tasks_config["poem"], agent=self.poet(), output_file="poem.md")

    @crew
    def crew(self):
        return Crew(agents=self.agents, tasks=self.tasks)
"""


def test_a_crewbase_class_is_imported_without_its_key(server, monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    Path("config").mkdir()
    Path("config/agents.yaml").write_text("poet: {role: Poet, goal: Rhyme., backstory: Old., llm: gpt-4o}")
    Path("config/tasks.yaml").write_text("poem: {description: Write., expected_output: A poem.}")
    Path("poems.py").write_text(PROJECT)
    assert main(["import", "poems.py:Poems", "-o", "crew.yaml"]) == 0
    told = capfd.readouterr().err
    assert "poem.md" in told and "callbacks" not in told
    assert server.key not in told + Path("crew.yaml").read_text()
    assert Crew.from_yaml("crew.yaml").run()["poem"].output == "ok"
    assert server.requests[0]["model"] == "gpt-4o"
