"""What a value is, and when two values are the same.

A value has two forms as JSON. The exact form keeps its types: `Codec` writes it for a store or another machine, and
keys are hashed from it. The plain form is what a model, a person or another program is shown.
"""

from __future__ import annotations

import base64
import copy
import dataclasses
import hashlib
import importlib
import itertools
import json
import re
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from microcrew._attachments import JSON_KEY, Attachment
from microcrew.errors import ConfigError, GraphError

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")

SCALARS = frozenset({str, int, float, bool, type(None)})
SHORTEST_SECRET = 6  # A shorter text is not blanked out, since it would match ordinary words.

# The exact form. JSON stands as it is, and any other value is an object with one of these keys.
TYPE_KEY = "$microcrew"
DICT_KEY = "$dict"
_MARKERS = frozenset({TYPE_KEY, DICT_KEY, JSON_KEY})


class NotAValue(TypeError):
    """An object whose content can't be read, such as a connection or a client."""


class Form(NamedTuple):
    """How the values of a class are taken apart into simpler ones, and put together again."""

    parts: Callable[[Any], Any]
    rebuild: Callable[[Any, Any], Any] = lambda kind, parts: kind(parts)


def _frame_parts(frame: Any) -> list[Any]:
    columns = [frame.iloc[:, position].reset_index(drop=True) for position in range(frame.shape[1])]
    return [frame.columns, frame.index, columns]


def _rebuild_frame(kind: Any, parts: list[Any]) -> Any:
    names, index, columns = parts
    frame = kind(dict(enumerate(columns)), index=range(len(index)))
    frame.columns, frame.index = names, index
    return frame


def _rebuild_index(_: object, parts: list[Any]) -> Any:
    labels, names = parts
    return sys.modules["pandas"].Index(labels).set_names(names)


def _rebuild_array(_: object, parts: list[Any]) -> Any:
    items, dtype, shape = parts
    return sys.modules["numpy"].array(items, dtype).reshape(shape)


def _rebuild_dataclass(kind: Any, fields: dict[str, Any]) -> Any:
    """Its `__post_init__` has run already, so it is not run again."""
    value = object.__new__(kind)
    for name, item in fields.items():
        object.__setattr__(value, name, item)
    return value


_ENUM = Form(lambda member: member.value)
_NAMED_TUPLE = Form(list, lambda kind, items: kind(*items))
_DATACLASS = Form(lambda value: fields_of(value), _rebuild_dataclass)
_ISO = Form(lambda moment: moment.isoformat(), lambda kind, text: kind.fromisoformat(text))
_BYTES = Form(lambda data: base64.b64encode(data).decode(), lambda kind, text: kind(base64.b64decode(text)))

# The classes are named by package, so that none has to be imported. A subclass has the form of its nearest base.
_FORMS: dict[str, Form] = {
    "builtins.tuple": Form(list),
    "builtins.list": Form(list),
    "builtins.set": Form(list),
    "builtins.frozenset": Form(list),
    "builtins.dict": Form(lambda mapping: [[key, item] for key, item in mapping.items()]),
    "builtins.str": Form(str.__str__),
    "builtins.int": Form(int),
    "builtins.float": Form(float),
    "builtins.complex": Form(str),
    "builtins.bytes": _BYTES,
    "builtins.bytearray": _BYTES,
    "builtins.range": Form(lambda numbers: [numbers.start, numbers.stop, numbers.step], _NAMED_TUPLE.rebuild),
    "collections.deque": Form(lambda queue: [list(queue), queue.maxlen], _NAMED_TUPLE.rebuild),
    "datetime.date": _ISO,
    "datetime.time": _ISO,
    "datetime.timedelta": Form(lambda span: [span.days, span.seconds, span.microseconds], _NAMED_TUPLE.rebuild),
    "decimal.Decimal": Form(str),
    "fractions.Fraction": Form(str),
    "ipaddress._IPAddressBase": Form(str),
    "pathlib.PurePath": Form(str),
    "re.Pattern": Form(lambda pattern: [pattern.pattern, pattern.flags], lambda _, parts: re.compile(*parts)),
    "uuid.UUID": Form(str),
    "zoneinfo.ZoneInfo": Form(str),
    "pydantic_core.Url": Form(str),
    "pydantic._BaseUrl": Form(str),
    "pydantic.BaseModel": Form(lambda model: dict(iter(model)), lambda kind, fields: kind.model_construct(**fields)),
    "numpy.datetime64": Form(str),
    "numpy.generic": Form(lambda number: number.item()),
    "numpy.ndarray": Form(lambda array: [array.tolist(), str(array.dtype), list(array.shape)], _rebuild_array),
    "pandas.Timestamp": Form(str),
    "pandas.Timedelta": Form(str),
    "pandas.NaTType": Form(lambda _: None, lambda *_: sys.modules["pandas"].NaT),
    "pandas.NAType": Form(lambda _: None, lambda *_: sys.modules["pandas"].NA),
    "pandas.Index": Form(lambda index: [index.tolist(), list(index.names)], _rebuild_index),
    "pandas.Series": Form(lambda one: [one.tolist(), one.index, str(one.dtype), one.name], _NAMED_TUPLE.rebuild),
    "pandas.DataFrame": Form(_frame_parts, _rebuild_frame),
    "polars.Series": Form(lambda series: [series.name, series.to_list()], _NAMED_TUPLE.rebuild),
    "polars.DataFrame": Form(lambda frame: frame.to_dict(as_series=False)),
}
_PACKAGES = {name.partition(".")[0] for name in _FORMS}

# These equal a plain dict, so JSON would change them unnoticed.
_DICTS: dict[str, Callable[[Any], Any]] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "defaultdict(int)": lambda items: defaultdict(int, items),
    "defaultdict(float)": lambda items: defaultdict(float, items),
    "defaultdict(list)": lambda items: defaultdict(list, items),
    "defaultdict(set)": lambda items: defaultdict(set, items),
    "defaultdict(dict)": lambda items: defaultdict(dict, items),
}


@lru_cache(maxsize=1024)
def _form_of(kind: type) -> Form | None:
    if issubclass(kind, Enum):
        return _ENUM
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _NAMED_TUPLE
    if dataclasses.is_dataclass(kind):
        return _DATACLASS
    if issubclass(kind, defaultdict):  # Those in `_DICTS` apart, its factory is code.
        return None
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next((_FORMS[name] for name in names if name in _FORMS), None)


def fields_of(value: Any) -> dict[str, Any]:
    """A dataclass's fields. Unlike `dataclasses.asdict`, it copies nothing."""
    kind: Any = type(value)
    return {name: getattr(value, name) for name in _field_names(kind)}


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


class Withheld:
    """Stands where a secret was, in a value that has come from a store."""

    def get_secret_value(self) -> str:
        raise GraphError("A secret is never stored. Give it again.")


class Codec:
    """The one walk over a value, which gives its exact form, and the way back.

    A class goes by its name, and is looked for among those that the program has loaded. Nothing is unpickled.
    """

    def dumps(self, value: Any) -> str:
        return json.dumps(self.encode(value), separators=(",", ":"))

    def loads(self, text: str) -> Any:
        return json.loads(text, object_hook=self._decode)

    def encode(self, value: Any) -> Any:
        try:
            return self.walk(value)
        except RecursionError:  # It holds itself.
            return self.opaque(value)

    def walk(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in SCALARS:
            return value
        if kind is list:
            return [self.walk(item) for item in value]
        if kind is dict and all(type(key) is str for key in value) and _MARKERS.isdisjoint(value):
            return {key: self.walk(item) for key, item in value.items()}
        if kind is Attachment:
            return value.as_json()
        if is_secret(value):
            return self.secret(value)
        if isinstance(value, dict) and (name := _name_of_dict(value)) in _DICTS:
            return {DICT_KEY: name, "items": self.walk(dict(value))}
        form = _form_of(kind)
        if form is None:
            return self.opaque(value)
        parts = self.walk(form.parts(value))
        if isinstance(value, set | frozenset):
            parts.sort(key=canonical)
        return {TYPE_KEY: self.name_of(kind), "parts": parts}

    def name_of(self, kind: type) -> str:
        return f"{kind.__module__}:{kind.__qualname__}"

    def secret(self, value: Any) -> Any:
        return {TYPE_KEY: "secret"}

    def opaque(self, value: Any) -> Any:
        """What stands for an object whose content can't be read."""
        raise NotAValue(f"a {type(value).__name__} has no JSON form")

    def rebuild(self, name: str, parts: Any) -> Any:
        if name == "secret":
            return Withheld()
        kind = self.find_class(name)
        form = _form_of(kind)
        if form is None:
            raise ValueError(f"a {kind.__name__} is no longer the kind of value that was stored")
        return form.rebuild(kind, parts)

    def find_class(self, name: str, likely: Iterable[type] = ()) -> type:
        """The file that one process runs as `__main__`, another may import under its own name."""
        module, _, qualname = name.partition(":")
        package = module.partition(".")[0]
        if package in _PACKAGES and hasattr(importlib.import_module(package), qualname):
            library_class: type = getattr(sys.modules[package], qualname)
            return library_class
        in_module: Any = getattr(sys.modules.get(module), qualname, None)
        for kind in itertools.chain(likely, [in_module], _subclasses(object)):
            has_the_name = isinstance(kind, type) and kind.__qualname__ == qualname
            is_ours = has_the_name and package == kind.__module__.partition(".")[0] == "microcrew"  # It may have moved.
            if is_ours or (has_the_name and (kind.__module__ == module or "__main__" in (kind.__module__, module))):
                return kind
        raise ConfigError(f"The class {module}.{qualname} is unknown here. Import it in the crew's file.")

    def _decode(self, data: dict[str, Any]) -> Any:
        if TYPE_KEY in data:
            return self.rebuild(data[TYPE_KEY], data.get("parts"))
        if DICT_KEY in data and "items" in data and data[DICT_KEY] in list(_DICTS):
            return _DICTS[data[DICT_KEY]](data["items"])
        return Attachment.if_any(data)


def _name_of_dict(value: dict[Any, Any]) -> str:
    if isinstance(value, defaultdict):
        return f"defaultdict({getattr(value.default_factory, '__name__', '')})"
    return type(value).__name__


def _subclasses(kind: type) -> Iterator[type]:
    """The newest come first, since a notebook's cell that has run twice leaves two classes of one name."""
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in reversed(subclasses):
        yield subclass
        yield from _subclasses(subclass)


# When two values are the same.

canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True, default=repr).encode


def hasher(text: str) -> hashlib.blake2b:
    return hashlib.blake2b(text.encode(), digest_size=16)


def digest(data: Any) -> str:
    """A short name for some JSON."""
    return hasher(canonical(data)).hexdigest()


class _KeyCodec(Codec):
    """The exact form, less what does not make a value another one: 5.0 is 5, and an empty cell is None."""

    def __init__(self, name_object: Callable[[Any], str]) -> None:
        self._name_object = name_object

    def walk(self, value: Any) -> Any:
        if type(value) in (str, int):
            return value
        if is_missing(value):
            return None
        if _is_numpy_scalar(value):
            value = value.item()
        if type(value) is float and value.is_integer():
            return int(value)
        if type(value) is Attachment:
            return {JSON_KEY: value.digest}
        return super().walk(value)

    def name_of(self, kind: type) -> str:
        return "Index" if _form_of(kind) is _FORMS["pandas.Index"] else kind.__name__  # It comes back as any kind.

    def opaque(self, value: Any) -> Any:
        return {TYPE_KEY: self._name_object(value)}


def content_of(value: Any, name_object: Callable[[Any], str] = lambda part: type(part).__name__) -> str:
    """A text that is equal for equal values. `name_object` names each object whose content can't be read."""
    return canonical(_KeyCodec(name_object).encode(value))


def fingerprint(value: Any) -> str:
    return hasher(content_of(value)).hexdigest()


def objects_in(value: Any) -> list[Any]:
    """The objects within a value whose content can't be read."""
    found: list[Any] = []

    def note(part: Any) -> str:
        found.append(part)
        return ""

    _KeyCodec(note).encode(value)
    return found


def copy_of(value: Any) -> Any:
    """A copy that code may change freely. The objects in it whose content can't be read are shared."""
    if type(value) in SCALARS:
        return value
    with suppress(TypeError):  # A model's private attribute may hold a lock or a connection.
        return copy.deepcopy(value, {id(part): part for part in objects_in(value)})
    return value


def is_missing(value: Any) -> bool:
    """Whether it is one of the ways to write an empty cell: None, NaN, or pandas' NaT and NA."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ in ("NaTType", "NAType")


def rows_of(table: Any) -> Any:
    """A pandas or polars frame as a list of dicts, with None for each missing cell. Anything else stays as it is."""
    if not any(base.__name__ == "DataFrame" for base in type(table).__mro__):
        return table
    columns = [str(name) for name in table.columns]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise GraphError(f"The table has two columns named {twice[0]!r}. Rename one.")
    rows = table.iter_rows() if hasattr(table, "iter_rows") else table.itertuples(index=False, name=None)
    return [{name: _as_cell(cell) for name, cell in zip(columns, row, strict=True)} for row in rows]


def _as_cell(cell: Any) -> Any:
    if is_missing(cell):
        return None
    return cell.item() if _is_numpy_scalar(cell) else cell


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "shape", None) == () and value.dtype.kind in "biufU"


def filled_cells(row: Mapping[Any, Any], columns: Iterable[str] | None = None) -> dict[str, Any]:
    """A row's cells that are not empty: all of them, or those in these columns."""
    cells = {str(name): cell for name, cell in row.items()}
    if columns is not None:
        cells = {name: cells.get(name) for name in columns}
    return {name: cell for name, cell in cells.items() if not (is_missing(cell) or (type(cell) is str and not cell))}


# Secrets.


def is_secret(value: Any) -> bool:
    """Whether it is a `SecretStr`, or one of its kind."""
    return hasattr(type(value), "get_secret_value")


def secrets_in(value: Any) -> list[Any]:
    found = []

    class Finder(_KeyCodec):
        def secret(self, value: Any) -> None:
            found.append(value)

    Finder(lambda _: "").encode(value)
    return found


def without(secrets: Iterable[str], text: str) -> str:
    """A text in which stars stand for each of the secrets."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


# The plain form. Prompts are made of it, and stored runs depend on those staying as they are.

# Tables and arrays print with their middle left out. Each of these methods gives all of one.
_WHOLE = ("to_csv", "write_csv", "to_pylist", "tolist")
_AS_THEY_ARE = SCALARS - {float}


def jsonable(value: Any, attachments: list[Attachment] | None = None, other: Callable[[Any], Any] = str) -> Any:
    """The nearest JSON value. What has none stands as `other` gives it, and an iterator is not used up.

    With a list of `attachments` it is for a model: each attachment joins the list, and stands by its label.
    """
    if type(value) in SCALARS:
        return None if value != value and attachments is not None else value  # A model is shown NaN as null.
    if isinstance(value, (list, tuple)):
        return [item if type(item) in _AS_THEY_ARE else jsonable(item, attachments, other) for item in value]
    if isinstance(value, dict):
        return {
            key if type(key) is str else as_text(key): (
                item if type(item) in _AS_THEY_ARE else jsonable(item, attachments, other)
            )
            for key, item in value.items()
        }
    if isinstance(value, Attachment):
        if attachments is None:
            return value.as_json()
        if value not in attachments:
            attachments.append(value)
        return str(value)
    if type(value).__module__.startswith("microcrew.") and dataclasses.is_dataclass(value):
        return jsonable(fields_of(value), attachments)
    if isinstance(value, bytes | bytearray) and attachments is not None:
        return _decoded(value)
    if isinstance(value, Iterator):
        return str(value)
    if is_missing(value):
        return None
    from pydantic_core import to_jsonable_python

    def without_json(part: Any) -> Any:
        if isinstance(part, Attachment):
            return jsonable(part, attachments)
        whole = next((getattr(part, name) for name in _WHOLE if hasattr(type(part), name)), None)
        return whole() if whole else other(part)

    try:
        return to_jsonable_python(value, fallback=without_json, context={Attachment: without_json})
    except ValueError:  # It holds itself, or bytes that are no text.
        return str(value)


def _decoded(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise GraphError(
            f"A model can't be shown {len(data):,} bytes that are no UTF-8 text. "
            "Wrap a picture or a PDF in Attachment(...), and decode anything else."
        ) from None


def show(value: Any, attachments: list[Attachment], other: Callable[[Any], Any] = str) -> str:
    """A string as it is, anything else as JSON, or failing that as it prints. Its attachments join the list."""
    if isinstance(value, Enum):
        value = value.value
    if not isinstance(value, str):
        try:
            plain = jsonable(value, attachments, other)
        except RecursionError:  # It holds itself.
            plain = str(value)
        value = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return valid_unicode(value)


def as_text(value: Any) -> str:
    """A value as a model would be shown it. This never fails: what no model can be shown stands as it prints."""
    try:
        return show(value, [])
    except GraphError:
        return str(value)


def strict_json(value: Any) -> Any:
    """As other programs read JSON: with no NaN, and no half of a surrogate pair."""
    return json.loads(valid_unicode(json.dumps(jsonable(value), ensure_ascii=False)), parse_constant=lambda _: None)


def with_attachments(data: Any) -> Any:
    """Plain JSON, with the attachments that `jsonable` wrote into it as they were."""
    return json.loads(json.dumps(data), object_hook=Attachment.if_any)


def valid_unicode(text: str) -> str:
    """Join split surrogate pairs and replace lone halves, which no encoder accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clip(text: str, limit: int) -> str:
    """At most `limit` characters of a text, and a marker that says how much is missing."""
    return text if len(text) <= limit else f"{text[:limit]}… [{len(text) - limit:,} more characters cut]"


def adapter(kind: type[T]) -> TypeAdapter[T]:
    """The validator that turns JSON into a type."""
    key: Any = kind
    return _adapter(key)


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def problems(error: ValidationError) -> str:
    """A validation error in one line, for a model or a person to act on."""
    places = ((".".join(map(str, found["loc"])), found["msg"]) for found in error.errors())
    return clip("; ".join(f"{place}: {message}" if place else message for place, message in places), 1000)
