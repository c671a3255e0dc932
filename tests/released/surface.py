"""The public surface of the microcrew that is imported, as a table of names, and what breaks between two of them.

Names are those that a user writes, so the internal modules may move.
"""

import argparse
import dataclasses
import importlib
import inspect
import io
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import griffe
from pydantic import BaseModel

import microcrew
from microcrew import LLM, Agent, Crew, Loop, Map, ReactAgent, Remote, RunError, Store, When, step, tool
from microcrew.cli import main
from microcrew.meta import MetaAgent, Toolbox
from microcrew.serve import create_app
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import MCP, Data, Email, Files, Memory, Tasks, Web
from microcrew.views.console import Console
from microcrew.views.otel import Spans

MODULES = ["", ".evals", ".events", ".meta", ".serve", ".spec", ".temporal", ".testing", ".toolkits"]
MODULES += [".toolkits.documents", ".views.otel"]
ALSO_PUBLIC = {"microcrew.views.console": ["Console"]}  # the manual names it, and its module has no `__all__`
# A user never makes one of these, so its arguments are no promise.
ONLY_RECEIVED = ("microcrew.Result", "microcrew.evals.Evaluation", "microcrew.evals.Case", "microcrew.evals.Comparison")
NOT_IN_THE_MANUAL = {"by_text", "issuer", "opaque", "problem", "slip"}  # fields of classes that have no public name
SPECIAL = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__"}
SPECIAL |= {"__lshift__", "__rlshift__", "__rrshift__", "__rshift__"}


def surface():
    with tempfile.TemporaryDirectory() as folder:
        return dict(sorted({**library(Path(folder)), **command(), **service()}.items()))


def as_text(table):
    return "".join(f"{name}\t{shape}".rstrip() + "\n" for name, shape in table.items())


def from_text(text):
    return dict(line.partition("\t")[::2] for line in text.splitlines())


def breaks(old, new):
    """What a program that was written against the old surface would stumble on."""
    found = []
    for name, shape in old.items():
        if name not in new:
            found.append(f"{name} is gone")
        elif shape.startswith("(") and new[name].startswith("("):
            found += [f"{name}: {change}" for change in _breaks_in_signature(shape, new[name])]
        elif name.endswith(" requires"):
            found += [f"{name} {word} too" for word in new[name].split() if word not in shape.split()]
        elif shape and shape != new[name]:
            found.append(f"{name} was {shape}, and is {new[name] or 'an attribute'}")
    return found


def _breaks_in_signature(old, new):
    before, after = (griffe.visit("api", Path("api.py"), f"def function{shape}: ...") for shape in (old, new))
    changes = griffe.find_breaking_changes(before, after)
    return [f"{change.kind.value}, from {old} to {new}" for change in changes]


# The library


def library(folder):
    public = {f"microcrew{name}": importlib.import_module(f"microcrew{name}").__all__ for name in MODULES}
    instances = {type(instance): instance for instance in _instances(folder)}
    table = {}
    for module, names in (public | ALSO_PUBLIC).items():
        for name in names:
            path, value = f"{module}.{name}", getattr(importlib.import_module(module), name)
            table[path] = "" if path in ONLY_RECEIVED else _shape(value)
            if inspect.isclass(value):
                table |= _members(path, instances.get(value, value))
                table |= {f"{path} is a {base.__name__}": "" for base in _public_bases(value)}
    for path, value in _received(folder).items():
        members = _members(path, value)
        table |= {name: shape for name, shape in members.items() if name.rpartition(".")[2] not in NOT_IN_THE_MANUAL}
    for name in ("microcrew.Crew.arun", "microcrew.Crew.stream", "microcrew.Crew.astream"):
        if "**" in table.get(name, ""):  # it passes on the arguments of `run`
            table[name] = table["microcrew.Crew.run"]
    return table


def _instances(folder):
    """Most attributes exist only on an instance. Nothing here connects to anything."""
    crew = _small_crew(folder)
    yield from (crew, crew.agents[0], crew.llm, crew.run(), tool(_look), RunError("Failed.", crew.last_result))
    yield from (LLM("groq"), Loop(), Map(), ReactAgent(), When(1), Remote("Other", "http://127.0.0.1"))
    yield from (Files(folder), Data(folder), Tasks(folder / "kept.db"), Memory(folder / "kept.db"), Web())
    yield from (Email("me@example.com", imap="127.0.0.1", smtp="127.0.0.1", password="none"), MCP("unstarted"))
    yield from (MetaAgent([], toolbox=False), Toolbox(folder / "tools"), Console(io.StringIO()), Spans())
    with Store(folder / "runs.db") as store:
        yield store


def _look():
    """Look."""


def _small_crew(folder):
    with Crew(llm=ScriptedLLM([call("_look"), "Done."]), store=folder / "runs.db", verbose=False) as crew:
        Agent("Agent", "", "Look.", tools=_look)
    return crew


def _received(folder):
    """The values that a user is handed, and whose classes have no public name."""
    crew, events = _small_crew(folder), []
    crew.on_event = events.append
    node = crew.run()["Agent"]
    reply = next(event.reply for event in events if isinstance(event, microcrew.events.ModelFinished))
    with Store(crew.store) as store:
        listed = store.runs()[0]
    return {
        "result[name]": node,
        "result[name].messages[0]": node.messages[0],
        "result[name].tool_calls[0]": node.tool_calls[0],
        "event.reply": reply,
        "event.reply.message.tool_calls[0]": reply.message.tool_calls[0],
        "request.tools[0]": crew.llm.requests[0].tools[0],
        "store.runs()[0]": listed,
        "step(function)": step(lambda: None),
    }


def _members(path, owner):
    kind = owner if inspect.isclass(owner) else type(owner)
    names = set(dir(owner))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, BaseModel):
        names = set(kind.model_fields)
    if issubclass(kind, Exception):
        names -= set(dir(OSError))
    table = {}
    for name in names:
        if name in SPECIAL or not name.startswith("_"):
            declared = inspect.getattr_static(kind, name, None)
            is_method = inspect.isfunction(declared) or isinstance(
                declared, classmethod | staticmethod | microcrew.Tool
            )
            table[f"{path}.{name}"] = _shape(getattr(owner, name)) if is_method and name not in SPECIAL else ""
    return table


def _public_bases(kind):
    known = [getattr(module, name) for module in (microcrew, microcrew.events) for name in module.__all__]
    return [base for base in kind.__mro__[1:] if base in [*known, ValueError, TimeoutError, Exception]]


class _Written(str):
    """A default as it would be written."""

    __repr__ = str.__str__


def _shape(value):
    """The signature of what can be called, without its annotations."""
    try:
        signature = inspect.signature(value.fn if isinstance(value, microcrew.Tool) else value)
    except (TypeError, ValueError):
        return ""
    parameters = []
    for parameter in signature.parameters.values():
        default = parameter.default
        if default is not parameter.empty and repr(default).startswith("<"):
            default = _Written("...")
        if isinstance(default, float) and default.is_integer():
            default = int(default)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


# The command


def command():
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown, suppress(SystemExit):
        main(["--help"])
    (commands,) = [action.choices for action in shown.call_args.args[0]._actions if isinstance(action.choices, dict)]
    table = {}
    for name, parser in commands.items():
        required = []
        for place, action in enumerate(action for action in parser._actions if not action.option_strings):
            table[f"microcrew {name} argument {place + 1}"] = ""
            required += [f"argument-{place + 1}"] if action.required else []
        for action in parser._actions:
            for flag in action.option_strings:
                table[f"microcrew {name} {flag}"] = _flag(action)
            required += action.option_strings[-1:] if action.required else []
        table[f"microcrew {name} requires"] = " ".join(required)
    return table


def _flag(action):
    if action.nargs == 0:
        return "a switch"
    return "a value" if action.default is None else f"a value, by default {action.default!r}"


# The service


def service():
    api = create_app(Crew()).openapi()
    table = {}
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            name = f"{method.upper()} {path}"
            table[name] = ""
            parameters = route.get("parameters", [])
            table |= {f"{name} {one['in']} {one['name']}": "" for one in parameters}
            table[f"{name} requires"] = " ".join(one["name"] for one in parameters if one["required"])
            table |= _fields(f"{name} takes ", _json_schema(route.get("requestBody", {})), api, taken=True)
            for status, response in route["responses"].items():
                if status.startswith("2"):
                    table[f"{name} gives {status}"] = ""
                    table |= _fields(f"{name} gives ", _json_schema(response), api, taken=False)
    return table


def _json_schema(body):
    return body.get("content", {}).get("application/json", {}).get("schema", {})


def _fields(prefix, schema, api, taken):
    if "$ref" in schema:
        schema = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    table = {}
    for option in schema.get("anyOf", []):
        table |= _fields(prefix, option, api, taken)
    if "items" in schema:
        table |= _fields(prefix, schema["items"], api, taken)
    if "type" in schema:
        table[f"{prefix.rstrip('. ')} as {schema['type']}"] = ""
    if taken and "properties" in schema:
        table[f"{prefix.rstrip('. ')} and requires"] = " ".join(schema.get("required", []))
    for name, inner in schema.get("properties", {}).items():
        table[prefix + name] = ""
        table |= _fields(f"{prefix}{name}.", inner, api, taken)
    return table
