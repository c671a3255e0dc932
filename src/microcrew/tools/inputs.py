"""`Input[T]`: a tool's parameter that the run's input of that name fills, and that a model never sees."""

from typing import Annotated, TypeAlias, TypeVar

T = TypeVar("T")

FROM_THE_RUN = object()
Input: TypeAlias = Annotated[T, FROM_THE_RUN]
