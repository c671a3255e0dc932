"""The code that crew.yaml names."""

from typing import Literal

from pydantic import BaseModel


class Rating(BaseModel):
    makes_deliveries: bool
    rating: Literal["hot", "warm", "cold"]


def company_size(*, employees: str, note: str) -> str:
    """A bad row fails here, before a model is paid for it. The keyword parameters are the row's columns."""
    if not note:
        raise ValueError("the note is empty")
    if not employees.isdecimal():
        raise ValueError(f"employees is {employees!r}, not a number")
    return f"The company has {employees} employees."
