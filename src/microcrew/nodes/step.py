"""`@step`: a plain function as a node."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, overload

from microcrew.engine.calls import RunFunction
from microcrew.engine.function import Function
from microcrew.engine.scope import Scope, Upstream
from microcrew.graph.node import Node
from microcrew.records.errors import GraphError


class Step(Node):
    """Takes its dependencies' outputs by position, run inputs as keyword-only arguments, and deps by name.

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
        self._positional = [name for name, kind in kinds.items() if kind < inspect.Parameter.KEYWORD_ONLY]
        self._keywords = [name for name, kind in kinds.items() if kind is inspect.Parameter.KEYWORD_ONLY]
        self._takes_all = inspect.Parameter.VAR_KEYWORD in kinds.values()
        self._returns = self._signature.return_annotation
        if self._returns is inspect.Signature.empty:
            self._returns = Any
        if isinstance(self._returns, str):  # resolved now, while a class local to the caller can still be found
            from microcrew.tools.schema import annotation

            with suppress(NameError):
                self._returns = annotation(self.fn, self._returns)
        super().__init__(name or getattr(self.fn, "__name__", "step"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        environment, deps = scope.environment, scope.plan.deps
        outputs = [output.value if output else None for output in upstream]
        args, kwargs = self._arguments(outputs, environment.inputs, environment.previous, deps)
        return await scope.perform(RunFunction(scope.path, args, kwargs, self.function(), deps, environment.row))

    def _arguments(
        self, outputs: list[Any], inputs: Mapping[str, Any], previous: Any, deps: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What it is called with, apart from its deps."""
        takes_outputs = any(name not in deps for name in self._positional)
        wanted = [name for name in inputs if name not in deps and (self._takes_all or name in self._keywords)]
        kwargs = {name: inputs[name] for name in wanted}
        if "previous" in self._keywords:
            kwargs.setdefault("previous", previous)
        return tuple(outputs) if takes_outputs else (), kwargs

    def parameters(self) -> list[str]:
        return self._positional + self._keywords

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        args, kwargs = self.function().with_deps(*self._arguments([None] * incoming, inputs, None, deps), deps)
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise GraphError(
                f"The step {self.name!r} can't be called: {error}. It gets {incoming} upstream output(s) by position, "
                f"and the run's inputs ({', '.join(inputs) or 'none'}) as keyword-only parameters, after a `*`. "
                "A connection or a token goes in deps=."
            ) from None

    def function(self) -> Function:
        return Function(self.name, self.fn, self._returns, signature=self._signature)

    def definition(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def tool_description(self) -> str:
        return inspect.getdoc(self.fn) or super().tool_description()


@overload
def step(fn: Callable[..., Any], /, *, name: str | None = None) -> Step: ...
@overload
def step(*, name: str | None = None) -> Callable[[Callable[..., Any]], Step]: ...
def step(
    fn: Callable[..., Any] | None = None, /, *, name: str | None = None
) -> Step | Callable[[Callable[..., Any]], Step]:
    """Make a function a node. It stays callable."""
    return functools.partial(Step, name=name) if fn is None else Step(fn, name)
