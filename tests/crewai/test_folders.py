"""A CrewAI project's two YAML files, run as they are or imported."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from microcrew import ConfigError, Crew, RunError
from microcrew.cli import main
from tests.model_server import tool_call

WRITER = {"role": "Writer\n", "goal": "Be read.", "backstory": "You are brief."}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MODEL", "MODEL_NAME", "OPENAI_MODEL_NAME", "OPENAI_API_BASE", "BASE_URL", "API_BASE"):
        monkeypatch.delenv(name, raising=False)


def project(agent=(), **tasks):
    """Writes a project as `crewai create` lays it out. A setting of `...` is left out."""
    config = Path("blog/src/blog/config")
    config.mkdir(parents=True, exist_ok=True)
    written = {}
    for name, own in (tasks or {"one": {}}).items():
        settings = {"description": f"Do job-{name}.", "expected_output": "Text.", "agent": "writer", **own}
        written[name] = {key: value for key, value in settings.items() if value is not ...}
    (config / "agents.yaml").write_text(yaml.dump({"editor": dict(WRITER), "writer": WRITER | dict(agent)}))
    (config / "tasks.yaml").write_text(yaml.dump(written, sort_keys=False))
    return "blog"


def job(request):
    return re.search(r"job-(\w+)", request.prompt)[1]


MIXED = {
    "a": {},
    "b": {"async_execution": True},
    "c": {"async_execution": True, "context": ["a"]},
    "d": {},
    "e": {"context": []},
    "f": {"context": ["d", "b"]},
}


@pytest.mark.parametrize("imported", [False, True])
def test_tasks_keep_crewais_order_and_context(imported, default_model):
    together, log = asyncio.Barrier(2), []

    async def reply(request):
        log.append(job(request))
        if job(request) in "bc":
            await asyncio.wait_for(together.wait(), 10)
        await asyncio.sleep(0.01)
        log.append(job(request))
        return f"done-{job(request)}"

    default_model.reply = reply
    folder = project(**MIXED)
    if imported:
        assert main(["import", folder, "-o", "crew.yaml"]) == 0
    crew = Crew.from_yaml("crew.yaml") if imported else Crew.from_crewai(folder)
    assert [agent.name for agent in crew.agents] == list(MIXED)
    assert crew.run().output == "done-f"
    seen = {job(request): "".join(re.findall(r"done-(\w)", request.prompt)) for request in default_model.requests}
    assert seen == {"a": "", "b": "", "c": "a", "d": "abc", "e": "", "f": "db"}
    assert re.fullmatch("aa[bc]{4}ddeeff", "".join(log))


def test_placeholders_are_filled_in_as_crewai_fills_them(default_model):
    text = 'On {topic}, {{topic}}, {topic.size}, {a.b}, {größe}, {"a": {topic}} for {my-reader}.'
    with pytest.warns(UserWarning, match="'my-reader' is called 'my_reader'"):
        crew = Crew.from_crewai(project({"role": "{topic} writer"}, one={"description": text, "markdown": True}))
    crew.run({"topic": "tides", "my_reader": "all"})
    system, user = (message["content"] for message in default_model.requests[0]["messages"])
    assert system == "You are tides writer. You are brief.\nYour goal: Be read."
    assert 'On tides, { tides }, {topic.size}, {a.b}, {größe}, {"a": tides} for all.' in user and "Markdown" in user


def test_the_error_for_unpaired_tasks_shows_the_pairs_of_the_projects_python(default_model):
    folder = project(one={"agent": ...}, two={"agent": ...})
    Path("blog/src/blog/crew.py").write_text(
        'raise SystemExit\nTask(config=self.tasks_config["one"], agent=self.writer(), output_json=Post)\n'
        'Task(config=self.tasks_config["two"], agent=self.editor())'
    )
    with pytest.raises(ConfigError, match=re.escape("assign={'one': 'writer', 'two': 'editor'}")):
        Crew.from_crewai(folder)
    with pytest.warns(UserWarning, match="crew.py also sets output_json"):
        assert Crew.from_crewai(folder, assign={"one": "writer", "two": "editor"}).run().output == "ok"


def test_what_a_projects_python_adds_is_named_unless_the_caller_gives_it(model_server):
    folder = project({"llm": "fast"}, one={}, two={})
    Path("blog/src/blog/crew.py").write_text(
        "@llm\ndef fast(self): ...\n@before_kickoff\ndef prepare(self): ...\n"
        'crewai.Task(config=self.tasks_config["two"], tools=[search])\nTask(config=self.tasks_config["one"])'
    )
    with pytest.raises(ConfigError, match="'writer' takes its model from crew.py"):
        Crew.from_crewai(folder)
    with pytest.warns(UserWarning) as caught:
        Crew.from_crewai(folder, tools={"two": []}, llm=model_server.llm())
    sets, order = (str(one.message) for one in caught)
    assert "also sets before_kickoff." in sets and "makes the tasks two, one" in order


def test_a_tasks_tools_replace_its_agents_and_max_iter_limits_their_rounds(default_model):
    def search(query: str):
        return query

    def count(text: str):
        return len(text)

    folder = project({"tools": ["search"], "max_iter": 1}, one={}, two={"tools": ["count"]})
    with pytest.raises(ConfigError, match=re.escape("tools={'one': [...]}")):
        Crew.from_crewai(folder)
    default_model.reply = [tool_call("search", query="x")]
    Crew.from_crewai(folder, tools={"writer": search, "two": [count]}).run()
    offered = [[tool["function"]["name"] for tool in request.get("tools", ())] for request in default_model.requests]
    assert offered == [["search"], [], ["count"]]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("gpt-4o", "openai:gpt-4o"),
        ("groq/openai/gpt-oss-120b", "groq:openai/gpt-oss-120b"),
        ("ollama_chat/llama3.2:1b", "ollama:llama3.2:1b"),
        ("claude-sonnet-4-5", "anthropic:claude-sonnet-4-5"),
        ("google/gemini-2.5-pro", "gemini:gemini-2.5-pro"),
    ],
)
def test_a_models_name_is_translated_from_the_file_or_the_environment(theirs, ours, monkeypatch):
    assert Crew.from_crewai(project({"llm": theirs})).agents[0].llm.model == ours
    monkeypatch.setenv("MODEL", theirs)
    assert Crew.from_crewai(project()).agents[0].llm.model == ours


def test_a_models_settings_and_openais_address_are_kept(model_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", model_server.url)
    monkeypatch.setenv("OPENAI_API_KEY", model_server.key)
    settings = {"model": "gpt-4o", "temperature": 0.5, "seed": 3}
    folder = project({"llm": settings})
    main(["import", folder, "-o", "crew.yaml"])
    for crew in (Crew.from_crewai(folder), Crew.from_yaml("crew.yaml")):
        crew.run()
        request = model_server.requests.pop()
        assert {key: request[key] for key in settings} == settings
        assert request.headers["Authorization"] == f"Bearer {model_server.key}"


def test_the_variables_of_a_new_project_name_the_model_and_its_address(model_server, monkeypatch):
    monkeypatch.setenv("MODEL", "ollama/llama3.1")
    monkeypatch.setenv("API_BASE", model_server.root)
    assert Crew.from_crewai(project()).run().output == "ok"
    assert (model_server.requests[0].path, model_server.requests[0]["model"]) == ("/api/chat", "llama3.1")


def test_llm_replaces_every_model_even_one_that_we_cannot_reach(model_server):
    folder = project({"llm": "watsonx/granite"})
    with pytest.raises(ConfigError, match="watsonx.*llm="):
        Crew.from_crewai(folder)
    assert Crew.from_crewai(folder, llm=model_server.llm()).run().output == "ok"


def test_a_guardrail_in_words_is_judged_by_the_model_and_later_tasks_see_only_what_passed(default_model):
    no, yes = '{"valid": false, "feedback": "Cut it."}', '{"valid": true, "feedback": ""}'
    default_model.reply = ["rambling", no, "terse", yes, "end"]
    result = Crew.from_crewai(project(one={"guardrail": "Under {ten} words."}, two={})).run({"topic": "x"})
    _, judged, again, _, later = (request.prompt for request in default_model.requests)
    assert "Under {ten} words." in judged and "rambling" in judged and "Cut it." in again
    assert "terse" in later and "rambling" not in later
    assert (result["one"].output, result.output, result.usage.requests) == ("terse", "end", 5)


def test_human_input_pauses_for_feedback_until_there_is_none(default_model):
    default_model.reply = ["first", "second", "third"]
    crew = Crew.from_crewai(project(one={}, two={"human_input": True, "context": [], "output_file": "post.md"}))
    crew.store = "runs.db"
    result = crew.run(run_id="post")
    for answer in ("Shorter.", ""):
        assert not Path("post.md").exists()
        result = crew.run(run_id="post", answers={result.questions[0].id: answer})
    assert result.output == Path("post.md").read_text() == "third"
    assert "Shorter." in default_model.requests[2].prompt and "first" not in default_model.requests[2].prompt


def test_a_reviewed_task_sees_only_its_context_and_still_waits_its_turn(default_model):
    default_model.reply = lambda request: f"done-{job(request)}"
    crew = Crew.from_crewai(project(a={}, b={}, c={"human_input": True, "context": ["a"]}))
    crew.on_question = lambda _: "yes"
    assert crew.run().output == "done-c"
    assert [job(request) for request in default_model.requests] == ["a", "b", "c"]
    assert re.findall(r"done-(\w)", default_model.requests[2].prompt) == ["a"]


def test_another_process_resumes_a_reviewed_task_without_paying_again(default_model):
    default_model.reply = ["draft", '{"valid": true, "feedback": ""}']
    folder = project(one={"guardrail": "Short.", "human_input": True, "output_file": "post.md"})
    crew = Crew.from_crewai(folder)
    crew.store = "runs.db"
    answers = {crew.run(run_id="post").questions[0].id: "yes"}
    code = f"import microcrew; crew = microcrew.Crew.from_crewai({folder!r}); crew.store = 'runs.db'\n"
    subprocess.run([sys.executable, "-c", f"{code}crew.run(run_id='post', answers={answers!r})"], check=True)
    assert Path("post.md").read_text() == "draft" and len(default_model.requests) == 2


def test_an_input_names_the_output_file_but_cannot_lead_out_of_its_folder(default_model, tmp_path):
    crew = Crew.from_crewai(project(one={"output_file": "{name}.md"}))
    assert crew.run({"name": "posts/é"}).output == Path("posts/é.md").read_text() == "ok"
    for name in ("posts/../up", str(tmp_path / "elsewhere")):
        with pytest.raises(RunError, match="leaves its folder"):
            crew.run({"name": name})


def test_a_setting_that_is_left_out_is_named_unless_it_is_switched_off():
    agent = {"max_rpm": 5, "colour": "red", "allow_delegation": False, "use_system_prompt": False, "verbose": True}
    with pytest.warns(UserWarning) as caught:
        Crew.from_crewai(project(agent))
    assert {str(one.message).split("`")[1] for one in caught} == {"max_rpm", "colour", "use_system_prompt"}


@pytest.mark.parametrize(
    ("agent", "task", "arguments", "message"),
    [
        ({"allow_delegation": True, "memory": True}, {}, {}, "(?s)`allow_delegation`.*`memory`"),
        ({}, {"output_pydantic": "Post"}, {}, "output_pydantic: Post"),
        ({}, {"context": ["later"]}, {}, "'later' as context, which is no task before it"),
        ({}, {"agent": "writter"}, {}, "Did you mean 'writer'"),
        ({}, {"expected_output": ...}, {}, "task 'one', expected_output is missing"),
        ({"max_iter": "many"}, {}, {}, "agent 'writer', max_iter is wrong"),
        ({"llm": ["a"]}, {}, {}, "agent 'writer'.*llm"),
        ({}, {"guardrail": {"a": "b"}}, {}, "task 'one', guardrail"),
        ({}, {}, {"assign": {"once": "writer"}}, "Did you mean 'one'"),
        ({}, {}, {"tools": {"writter": []}}, "Did you mean 'writer'"),
    ],
)
def test_what_cannot_be_kept_is_an_error_that_names_it(agent, task, arguments, message):
    with pytest.raises(ConfigError, match=message):
        Crew.from_crewai(project(agent, one=task), **arguments)


def test_a_source_that_is_no_project_is_refused():
    for source, message in (("nowhere", "no agents.yaml in nowhere"), (object(), "Give a crewai.Crew")):
        with pytest.raises(ConfigError, match=message):
            Crew.from_crewai(source)


def test_import_lists_what_is_left_to_do_and_overwrites_nothing(capfd):
    task = {"agent": ..., "output_file": "post.md", "output_json": "Post", "guardrail": "Short.", "human_input": True}
    folder = project({"memory": True, "tools": ["search"], "llm": {"model": "groq/x", "api_key": "sk-1"}}, one=task)
    assert main(["import", folder]) == 2
    assert "--assign one=editor" in capfd.readouterr().err
    assert main(["import", folder, "--assign", "one=writer"]) == 0
    text, told = capfd.readouterr()
    for left in ("memory", "search", "post.md", "Post", "guardrail", "human_input", "key"):
        assert left in told and left in text
    assert "sk-1" not in text + told
    Path("crew.yaml").write_text(text)
    assert main(["import", folder, "--assign", "one=editor", "-o", "crew.yaml"]) == 2
    assert Crew.from_yaml("crew.yaml").agents[0].llm.model == "groq:x"


def test_a_crew_with_only_its_own_tools_loads_none_of_this():
    code = (
        "import sys, microcrew\n"
        "microcrew.Agent('A', '', 'Do.', tools=[microcrew.tool(lambda: 1, name='one')])\n"
        "print([name for name in sys.modules if 'foreign' in name or 'microcrew._crewai' in name])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_an_import_writes_no_secret(capfd):
    settings = {"aws_secret_access_key": "hunter3", "extra_body": {"api_key": "hunter4"}, "top_k": 5}
    llm = {"model": "openai/m", "base_url": "https://ada:hunter2@llm.example.com/v1", "additional_params": settings}
    assert main(["import", project({"llm": llm}), "-o", "crew.yaml"]) == 0

    written = Path("crew.yaml").read_text()
    assert "hunter" not in written + "".join(capfd.readouterr())
    assert "https://llm.example.com/v1" in written and "top_k" in written
    assert "may be secret: the login or query of https://llm.example.com/v1, aws_secret_access_key, api_key" in written


def test_a_review_that_a_folders_python_asks_for_is_not_skipped(default_model):
    folder, asked = project(), []
    code = Path("blog/src/blog/crew.py")
    code.write_text("Task(config=self.tasks_config['one'], human_input=True)")
    crew = Crew.from_crewai(folder)
    crew.on_question = lambda question: asked.append(question) or ""
    crew.run()
    assert len(asked) == 1

    code.write_text("Task(config=self.tasks_config['one'], guardrail=is_polite)")
    with pytest.raises(ConfigError, match="sets guardrail, which would be skipped"):
        Crew.from_crewai(folder)


def test_an_output_file_may_be_a_block_scalar(default_model):
    Crew.from_crewai(project(one={"output_file": "report.md\n"})).run()
    assert Path("report.md").read_text() == "ok"


@pytest.mark.parametrize(
    ("model", "level", "sent"),
    [
        ("openai/gpt-5", "minimal", {"reasoning": {"effort": "minimal"}}),
        ("groq/qwen/qwen3", "default", {"reasoning_effort": "default"}),
        ("anthropic/claude-sonnet-5-6", "xhigh", {"output_config": {"effort": "high"}}),
    ],
)
def test_any_reasoning_effort_is_carried_over(model_server, monkeypatch, model, level, sent):
    crew = Crew.from_crewai(project({"llm": {"model": model, "reasoning_effort": level, "api_key": model_server.key}}))
    monkeypatch.setenv(f"{model.partition('/')[0].upper()}_BASE_URL", model_server.root)
    crew.run()
    assert sent.items() <= model_server.requests[0].items()
