"""`@step`: a plain function as a node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, overload

from microcrew.engine.node import Node
from microcrew.engine.scope import Scope, Upstream
from microcrew.records.calls import StepCall
from microcrew.records.errors import GraphError


class Step(Node):
    """Takes its dependencies' outputs by position, and run inputs as keyword-only arguments.

    In a loop it may also take `previous`, the last round's final output. A step with no positional parameter
    just waits for its dependencies.
    """

    kind = "step"

    def __init__(self, fn: Callable[..., Any], name: str | None = None) -> None:
        if not callable(fn):
            raise GraphError(f"@step takes a function, not {fn!r}. To name the step, write @step(name=...).")
        self.fn: Callable[..., Any] = fn.fn if isinstance(fn, Step) else fn
        functools.update_wrapper(self, self.fn, updated=())
        self._signature = inspect.signature(self.fn)
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        self._positional = any(kind < inspect.Parameter.KEYWORD_ONLY for kind in kinds.values())
        self._keywords = [name for name, kind in kinds.items() if kind is inspect.Parameter.KEYWORD_ONLY]
        self._takes_all = inspect.Parameter.VAR_KEYWORD in kinds.values()
        self._returns = self._signature.return_annotation
        if isinstance(self._returns, str):  # resolved now, while a class local to the caller can still be found
            from microcrew.tools.schema import annotation

            with suppress(NameError):
                self._returns = annotation(self.fn, self._returns)
        super().__init__(name or getattr(self.fn, "__name__", "step"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def _purpose(self) -> str:
        return inspect.getdoc(self.fn) or super()._purpose()

    def _wanted(self, inputs: Collection[str]) -> list[str]:
        return [name for name in inputs if self._takes_all or name in self._keywords]

    def _check(self, inputs: Collection[str], incoming: int) -> None:
        extra = ["previous"] * ("previous" in self._keywords)
        try:
            self._signature.bind(*[None] * incoming * self._positional, **dict.fromkeys(self._wanted(inputs) + extra))
        except TypeError as error:
            raise GraphError(
                f"The step {self.name!r} can't be called: {error}. It gets {incoming} upstream output(s) by position, "
                f"and the run's inputs ({', '.join(inputs) or 'none'}) as keyword-only parameters, after a `*`."
            ) from None

    async def _execute(self, scope: Scope, upstream: Upstream) -> Any:
        args = tuple(output and output.value for output in upstream) if self._positional else ()
        kwargs = {name: scope.setting.inputs[name] for name in self._wanted(scope.setting.inputs)}
        if "previous" in self._keywords:
            kwargs.setdefault("previous", scope.setting.previous)
        return await scope.perform(StepCall(scope.path, args, kwargs), self)


@overload
def step(fn: Callable[..., Any], /, *, name: str | None = None) -> Step: ...
@overload
def step(*, name: str | None = None) -> Callable[[Callable[..., Any]], Step]: ...
def step(
    fn: Callable[..., Any] | None = None, /, *, name: str | None = None
) -> Step | Callable[[Callable[..., Any]], Step]:
    """Make a function a node. It stays callable."""
    return functools.partial(Step, name=name) if fn is None else Step(fn, name)
