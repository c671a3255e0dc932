"""A function that a node calls, and its value as JSON, for a store or another machine."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from microcrew.records.errors import NodeError
from microcrew.records.values import Codec, adapter, secrets_in


@dataclass(eq=False)
class Function:
    """`returns` is the type by which its value is stored, if pydantic knows that type."""

    name: str
    fn: Callable[..., Any]
    returns: Any = Any
    check: Callable[..., Any] | None = None  # The user's `check=`, if `fn` only wraps that.
    signature: inspect.Signature | None = None  # A step's, whose parameters may name deps.

    @property
    def is_check(self) -> bool:
        return self.check is not None

    @property
    def code(self) -> Callable[..., Any]:
        """The function whose code counts in the call's key."""
        return self.check or self.fn

    def with_deps(
        self, args: Iterable[Any], kwargs: dict[str, Any], deps: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with each dependency that a parameter names in that parameter's place."""
        args, kwargs = list(args), dict(kwargs)
        parameters = self.signature.parameters.values() if self.signature and deps else ()
        for position, parameter in enumerate(parameters):
            if parameter.name not in deps or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.kind is parameter.KEYWORD_ONLY or position > len(args):
                kwargs[parameter.name] = deps[parameter.name]
            else:
                args.insert(position, deps[parameter.name])
        return args, kwargs

    def dump(self, value: Any) -> str:
        try:
            if secrets_in(value):
                raise ValueError("a secret is never stored")
            if not self._is_typed():
                return Codec().dumps(value)
            text = adapter(self.returns).dump_json(value, warnings="error", round_trip=True).decode()
            if self.load(text) != value:
                raise ValueError("JSON would change it")
            return text
        except Exception as error:
            raise NodeError(
                f"the step {self.name!r} returned a {type(value).__name__}, which can't travel as JSON to a store or "
                f"another machine ({str(error).splitlines()[0]}). Give it a return annotation that fits and that "
                "pydantic can serialise, or return plain data, such as a file's path."
            ) from error

    def load(self, text: str) -> Any:
        if self._is_typed():
            return adapter(self.returns).validate_json(text, by_name=True)
        return Codec().loads(text)

    def _is_typed(self) -> bool:
        if self.returns is Any:
            return False
        from pydantic import PydanticUserError

        try:
            adapter(self.returns)
        except PydanticUserError:  # It is a frame, say.
            return False
        return True
