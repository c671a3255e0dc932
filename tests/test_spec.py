import random
import sys
import textwrap
from pathlib import Path

import pytest

from microcrew import ConfigError, Crew, GraphError
from microcrew.meta import Toolbox
from microcrew.spec import AgentSpec, CrewSpec, SpecError, build_crew, parse_spec, to_yaml
from microcrew.spec.document import Document
from microcrew.testing import ScriptedLLM, call
from tests.model_server import ModelServer, Raw

ROUTED = """
agents:
  - {name: Router, task_description: Choose., choices: {a: the first, b: the second}}
  - {name: A, task_description: Work., after: Router, when: a}
  - {name: B, task_description: Work., after: Router, when: b, enabled: %s}
  - {name: AfterB, task_description: Work., after: B}
  - {name: End, task_description: Work., after: [A, AfterB]}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(text, replies=None, **modules):
        for name, source in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        (tmp_path / "crew.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        crew = Crew.from_yaml(tmp_path / "crew.yaml")
        crew.verbose, crew.llm = False, crew.llm if replies is None else ScriptedLLM(replies)
        return crew

    return load


def agent(*lines):
    """One agent, whose further lines start at line 4."""
    return "agents:\n  - name: A\n    task_description: Work.\n" + "".join(f"    {line}\n" for line in lines)


def test_a_file_gives_the_agents_their_arguments_and_edges(load):
    crew = load(
        """
        name: poems
        max_concurrency: 2
        budget: {requests: 5}
        agents:
          - name: Translator
            task_description: Translate.
            after: Poet
            tools:
          - name: Poet
            backstory: You are a poet.
            task_description: Write about {topic}.
            task_expected_output: Four lines.
            max_rounds: 4
            timeout: 1.5
        """,
        ["a poem", "un poema"],
    )
    assert crew.run({"topic": "the sea"}).output == "un poema"
    assert "Write about the sea.\n\nExpected output: Four lines." in crew.llm.requests[0].prompt
    assert "a poem" in crew.llm.requests[1].prompt
    poet = crew.agents[1]
    assert (poet.backstory, poet.max_rounds, poet.timeout) == ("You are a poet.", 4, 1.5)
    assert (crew.name, crew.max_concurrency, crew.budget.requests) == ("poems", 2, 5)


@pytest.mark.parametrize(("reply", "chosen"), [("yes", "1"), ("no", "1.10"), ("010", "12:30")])
def test_words_that_yaml_takes_for_other_types_stay_as_written(load, reply, chosen):
    text = """
    agents:
      - {name: on, task_description: 2024-01-01, choices: [yes, no, 010]}
      - {name: 1, task_description: x, after: on, when: yes}
      - {name: 1.10, task_description: x, after: on, when: no}
      - {name: 12:30, task_description: x, after: on, when: 010}
    """
    assert load(text, lambda request: reply if request.agent == "on" else request.agent).run().output == chosen


@pytest.mark.parametrize(
    ("output", "when", "hit", "miss"),
    [("bool", "yes", "true", "false"), ("int", "[1, 2]", "2", "3"), ("str", "approved", "Approved.", "Not approved")],
)
def test_when_is_read_as_the_type_of_the_output_that_it_tests(load, output, when, hit, miss):
    text = agent(f"output: {output}") + f"  - {{name: B, task_description: x, after: A, when: {when}}}"
    assert load(text, [hit, "ran"]).run()["B"].status == "done"
    assert load(text, [miss]).run()["B"].status == "skipped"


def test_when_tests_the_router_among_several_sources(load):
    text = agent("choices: [x, y]") + "  - {name: B, task_description: x}\n"
    text += "  - {name: C, task_description: x, after: [A, B], when: x}"
    assert load(text, {"A": "y", "B": "x"}).run()["C"].status == "skipped"


def test_a_router_is_told_what_each_choice_is_for(load):
    crew = load(ROUTED % "yes", {"Router": "b", "B": "1", "AfterB": "2", "End": "3"})
    assert crew.run()["A"].status == "skipped"
    assert crew.llm.requests[0].messages[0].content == "a: the first\nb: the second"


def test_a_disabled_branch_leaves_the_router_and_takes_its_followers_along(load):
    crew = load(ROUTED % "no", {"Router": ["b", "a"], "A": "1", "End": "2"})
    assert [node.name for node in crew.agents] == ["Router", "A", "End"]
    assert crew.run().output == "2"
    assert "the second" not in crew.llm.requests[0].prompt


def test_a_disabled_agent_in_a_chain_is_bypassed_and_needs_none_of_its_tools(load):
    text = agent() + "  - {name: B, task_description: x, after: A, enabled: false, tools: [missing:tool]}\n"
    first, last = load(text + "  - {name: C, task_description: x, after: B}").agents
    assert last.dependencies == [first]


def test_switching_nodes_off_in_a_plain_graph_keeps_the_order_of_the_rest():
    def ancestors(node):
        return {name for source in node.dependencies for name in (source.name, *ancestors(source))}

    rng = random.Random(6)
    for _ in range(50):
        after = {str(n): [str(m) for m in range(n) if rng.random() < 0.3] for n in range(8)}
        on = set(rng.sample(sorted(after), 5))
        whole, part = (
            build_crew(
                CrewSpec(
                    agents=[AgentSpec(name=n, task_description="x", after=after[n], enabled=n in live) for n in after]
                )
            )
            for live in (after, on)
        )
        expected = {node.name: ancestors(node) & on for node in whole.agents if node.name in on}
        assert {node.name: ancestors(node) for node in part.agents} == expected


def test_loops_maps_and_steps_can_be_written(load):
    text = """
    agents:
      - {name: Lister, task_description: List., output: list}
      - name: Each
        after: Lister
        map:
          - name: Review
            until: good
            max_rounds: 5
            loop:
              - {name: Writer, task_description: "Write on {item}."}
              - {name: Critic, task_description: Judge., after: Writer, choices: [good, bad]}
      - {name: Count, after: Each, step: counting:count}
    """
    replies = {"Lister": [["x", "y"]], "Writer": "text", "Critic": lambda r: "good" if r.path[-2] == 2 else "bad"}
    crew = load(text, replies, counting="def count(verdicts): return verdicts.count('good')")
    result = crew.run()
    assert (result.output, result.usage.requests) == (2, 9)


def test_types_predicates_and_tools_come_from_modules_beside_the_file(load):
    code = """
    from pydantic import BaseModel
    class Order(BaseModel):
        items: list[str]
    def large(order): return len(order.items) > 1
    def items(order): return order.items
    def shout(text: str): return text.upper()
    """
    text = agent("output: shop:Order") + (
        "  - {name: M, after: A, when: shop:large, over: shop:items,"
        "     map: [{name: B, task_description: x, tools: shop:shout}]}"
    )
    replies = {
        "A": {"items": ["a", "b"]},
        "B": lambda r: r.messages[-1].content if r.messages[-1].role == "tool" else call("shout", text="hi"),
    }
    assert load(text, replies, shop=code).run().output == ["HI", "HI"]


def test_two_folders_can_each_have_a_module_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "email.py").write_text(f"def who(): return {name!r}")
        (tmp_path / name / "crew.yaml").write_text("agents: [{name: S, step: email:who}]")
        assert Crew.from_yaml(tmp_path / name / "crew.yaml").run().output == name


def test_a_toolkit_gets_typed_settings_and_paths_relative_to_the_file(load, tmp_path):
    text = agent("tools:", "- ask_user", "- Files: {root: 2024, approve: no, only: [write_file]}", "- Tasks: todo.db")
    crew = load(text, [(call("write_file", path="x.txt", text="hi"), call("add_task", title="t")), "done"])
    crew.run()
    assert [tool.name for tool in crew.llm.requests[0].tools][:3] == ["ask_user", "write_file", "add_task"]
    assert (tmp_path / "2024" / "x.txt").read_text() == "hi"
    assert (tmp_path / "todo.db").exists()


def test_a_model_takes_settings_fallbacks_and_a_key_by_its_variable(load, monkeypatch):
    with ModelServer([Raw(404, {"error": {"code": "model_not_found"}})]) as server:
        settings = f"base_url: '{server.url}', api_key_env: MY_KEY, temperature: 0"
        crew = load(f"llm: [{{model: first, {settings}}}, {{model: second, {settings}}}]\n{agent()}")
        with pytest.raises(ConfigError, match="MY_KEY is not set"):
            crew.run()
        monkeypatch.setenv("MY_KEY", server.key)
        assert crew.run().output == "ok"
    assert [request["model"] for request in server.requests] == ["first", "second"]
    assert server.requests[0].headers["Authorization"] == f"Bearer {server.key}"
    assert server.requests[0]["temperature"] == 0


def test_an_mcp_server_starts_in_the_folder_of_the_file(load):
    text = agent("tools:", f"- MCP: {{target: ['{sys.executable}', server.py, stdio], only: add}}")
    (add,) = load(text, server=(Path(__file__).parent / "toolkits" / "mcp_server.py").read_text()).agents[0].tools
    assert add.run(a=1, b=2) == "3"


def test_a_toolbox_offers_the_tools_in_its_folder(load, tmp_path):
    Toolbox(tmp_path / "box").add('def double(n: int) -> int:\n    """Double it."""\n    return 2 * n')
    crew = load(agent("tools: [{Toolbox: {folder: box, seconds: 2}}]"), [call("double", n=21), "done"])
    assert crew.run()["A"].tool_calls[0].result == "42"


def test_anchors_and_merges_work(load):
    first, second = load("agents:\n- &a {name: A, task_description: Work.}\n- {<<: *a, name: B, after: A}").agents
    assert (second.name, second.task_description, second.dependencies) == ("B", "Work.", [first])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    text = agent("backstory: |", "  café", "  crème").replace("\n", "\r\n")
    assert load(text.encode(encoding)).agents[0].backstory == "café\ncrème\n"


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
MISTAKES = [
    (agent("backstroy: x"), ":4: .*Did you mean 'backstory'"),
    ("agent: []", ":1: .*Did you mean 'agents'"),
    ("agents:\n- name: L\n  lop: []", ":3: .*Did you mean 'loop'"),
    ("agents:\n- name: A\n", ":2: task_description is missing"),
    ("agents:\n  name: A\n", ":1: agents needs a list"),
    ("- name: A", ":1: The crew needs `key: value`"),
    (agent("max_rounds: many"), ":4: max_rounds is wrong"),
    (agent("backstory: {role}"), ":4: backstory needs text. Put it in quotes"),
    (agent("backstory: Note: be brief"), ":4: This is not valid YAML"),
    ("agents:\n\t- name: A", ":2: .*Use plain spaces"),
    (agent("name: B"), ":4: 'name' is given twice, first on line 2"),
    (agent() + "  - {name: A, task_description: x}", ":4: Two nodes are named 'A'"),
    (agent() + "  - name: Writer\n    task_description: x\n    after:\n    - A\n    - writr", ":8: .*mean 'Writer'"),
    (agent("after: A"), ":4: There is a cycle: A >> A"),
    (agent("when: x"), ":4: 'A' has `when` but no `after`"),
    (agent("choices: [search]") + "  - {name: B, task_description: x, after: A, when: serch}", ":5: .*mean 'search'"),
    (agent("choices: [x]") + "  - {name: B, task_description: x, after: A, when: x, enabled: no}", ":4: All that"),
    (agent("choices: [x]", "output: int"), ":5: A router's output"),
    (agent("enabled: no"), ":1: Nothing here is enabled"),
    (agent("output: lsit"), ":4: .*Did you mean 'list'"),
    (agent("tools:", "- ask_user", "- web"), ":6: .*Did you mean 'Web'"),
    (agent("tools: Files"), ":4: Files needs the setting 'root'"),
    (agent("tools:", "- Files:", "    rot: ."), ":6: .*Did you mean 'root'"),
    (agent("tools:", "- Files:", "    root: .", "    approve: perhaps"), ":7: approve is wrong"),
    (agent("tools:", "- Files:", "    root: .", "    only: write"), ":7: .*Did you mean 'write_file'"),
    (agent("tools: json:lods"), ":4: .*Did you mean 'loads'"),
    (agent("tools: no_such_module:f"), ":4: There is no module"),
    (agent("llm:", "  model: m", "  temprature: 1"), ":6: .*Did you mean 'temperature'"),
    ("version: 2\nnovelty: 1", ":1: This is version 2.*Upgrade"),
    (agent("backstory: !!python/object/apply:os.getcwd []"), ":4: The tag .* is not allowed"),
    ("agents: &a [*a]", ":1: .*holds itself"),
    ("[" * 40 + "]" * 40, ":1: .*limit of 32"),
    ("- " * 5000, " is nested deeper"),
    (BOMB, r":\d+: With its aliases"),
    ("#" * 1_000_001, " is over the limit"),
    ('name: "\\U99999999"', " has a .* escape"),
    ("# nothing\n", " is empty"),
    (agent("backstory: café").encode("cp1252"), ": .*Save it as UTF-8"),
]


@pytest.mark.parametrize(("text", "expected"), MISTAKES, ids=[expected for _, expected in MISTAKES])
def test_a_mistake_gives_the_file_the_line_and_a_way_out(load, text, expected):
    with pytest.raises(ConfigError, match=f"crew.yaml{expected}"):
        load(text)


def test_an_error_in_a_module_gives_its_line_too(load):
    with pytest.raises(ConfigError, match="crew.yaml:4: Can't import faulty, line 2: ZeroDivisionError"):
        load(agent("tools: faulty:f"), faulty="a = 0\nb = 1 / a")


@pytest.mark.parametrize(
    "line", ["llm: {model: m, api_key: s3cret}", "tools: [{Email: {address: a@example.test, password: s3cret}}]"]
)
def test_a_secret_in_the_file_is_refused_and_not_repeated(load, line):
    with pytest.raises(ConfigError, match="Keep secrets out of the file") as error:
        load(agent(line))
    assert "s3cret" not in str(error.value)


def test_a_damaged_file_loads_or_gives_our_own_error(load):
    rng, text, refused = random.Random(6), ROUTED % "no" + "    \nllm: {model: m}\nbudget: {tokens: 1}", 0
    pieces = [*"{}[]:,-&*!|'\"\n ~", "loop", "map", "when", "tools", "null", "Files", "<<", "choices", "\\U"]
    for _ in range(300):
        at = rng.randrange(len(text))
        try:
            load(text[:at] + rng.choice(pieces) + text[at + rng.randrange(6) :]).topological_sort()
        except SpecError as error:
            refused += "crew.yaml" in str(error)
    assert refused > 150


def test_a_plan_gets_the_granted_tools_by_name():
    def search(query: str):
        return "found"

    crew = build_crew(
        parse_spec({"agents": [{"name": 1, "task_description": "x", "tools": "search"}]}), {"search": search}
    )
    assert crew.agents[0].tools[0].run(query="q") == "found"
    with pytest.raises(GraphError, match="Did you mean 'search'"):
        build_crew(CrewSpec(agents=[AgentSpec(name="A", task_description="x", tools=["serch"])]), {"search": search})


@pytest.mark.parametrize(
    "node",
    [
        {"task_description": "x", "tools": ["os:getcwd"]},
        {"task_description": "x", "tools": [{"Files": "."}]},
        {"task_description": "x", "output": "pathlib:Path"},
        {"task_description": "x", "llm": "local"},
        {"step": "os:getcwd"},
    ],
)
def test_a_plan_reaches_nothing_that_was_not_granted(node):
    with pytest.raises(SpecError, match="A plan can't use|There is no tool"):
        build_crew(parse_spec({"agents": [{"name": "A", **node}]}))


def test_a_spec_survives_being_written_as_yaml(tmp_path):
    rng = random.Random(6)
    pieces = [
        "no",
        "null",
        "~",
        "1.10",
        "{x}",
        ": ",
        "\n",
        " ",
        "#",
        "é",
        "'",
        '"',
        "<<",
        "- ",
        "\x1b",
        "\x85",
        "\t",
        "😀",
    ]
    for _ in range(100):
        name, text = ("".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in "ab")
        inner = {"name": name, "task_description": text, "choices": [text], "enabled": False, "timeout": 1e-7}
        spec = parse_spec({"llm": {"model": text}, "agents": [{"name": "L", "until": text, "loop": [inner]}]})
        (tmp_path / "saved.yaml").write_text(to_yaml(spec), encoding="utf-8")
        assert parse_spec(Document(tmp_path / "saved.yaml").data) == spec


OWN_KITS = """
def one(x: int) -> int:
    "Give x."
    return x
class Loose:
    def __init__(self, size: int = 1, *more, **options):
        if size < 0:
            raise ValueError("size is too small")
        self.tools = [one]
made = Loose()
"""


@pytest.mark.parametrize("entry", ["'own_kits:Loose'", "{'own_kits:Loose': 2}"])
def test_a_toolkit_that_takes_any_arguments_needs_none(load, entry):
    crew = load(agent(f"tools: [{entry}]"), [call("one", x=7), "Done."], own_kits=OWN_KITS)
    assert crew.run()["A"].tool_calls[0].result == "7"


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{'own_kits:Loose': -1}", "size is too small"),
        ("{'own_kits:made': x}", "takes no settings"),
        ("{ask_user: true}", "takes no settings"),
        ("{Files: {root: ., encoding: latin-99}}", "no encoding 'latin-99'"),
    ],
)
def test_a_setting_that_a_toolkit_refuses_is_a_mistake_with_a_line(load, entry, said):
    with pytest.raises(SpecError, match=f"crew.yaml:4: .*{said}"):
        load(agent(f"tools: [{entry}]"), own_kits=OWN_KITS)


def test_a_choice_needs_no_description(load):
    crew = load(agent("choices:", "  mail: for letters", "  chat:"), ["chat"])
    assert (crew.run().output, crew.agents[0].backstory) == ("chat", "mail: for letters")


def test_a_name_that_is_written_as_a_block_is_the_same_name(load):
    crew = load(
        """
        agents:
          - name: >
              Researcher
            task_description: Look.
          - name: Writer
            task_description: Write.
            after: |
              Researcher
        """
    )
    assert [node.name for node in crew.agents[1].dependencies] == ["Researcher"]


def test_a_file_has_tolerance_checks_and_people(load):
    crew = load(
        """
        agents:
          - name: Each
            over: rows
            tolerate: 50%
            map:
              - {name: Writer, task_description: "{item.name}", check: "rules_of_tea:is_long"}
          - {name: Editor, after: Each, human: Send them, choices: [yes, no]}
          - {name: Sender, after: Editor, when: yes, task_description: Send.}
        """,
        {"Writer": ["a", "long one"], "Sender": "sent"},
        rules_of_tea="def is_long(text): return len(text) > 3",
    )
    crew.on_question = lambda question: "long one" in question.text and "yes"
    result = crew.run({"rows": [{"name": "Ada"}, {}]})
    assert (result["Each"].output, result.output) == (["long one", None], "sent")


def test_examples_are_shown_as_earlier_turns(load):
    crew = load(agent("examples: [{input: 2 + 2, output: 4}]"), ["Done."])
    crew.run()
    assert [message.content for message in crew.llm.requests[0].messages] == ["2 + 2", "4", "Work."]


def test_a_map_knows_its_rows_by_its_key(load):
    crew = load("agents: [{name: M, over: rows, key: id, map: [{name: A, task_description: Work.}]}]", [])
    with pytest.raises(GraphError, match="same key"):
        crew.run({"rows": [{"id": 1, "note": "a"}, {"id": 1, "note": "b"}]})
