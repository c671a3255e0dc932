"""Numbers as spreadsheets write them: with groups of digits, either decimal mark, a currency or brackets."""

from __future__ import annotations

import re
from decimal import Decimal

UNIT = r"[$€£¥₹%]|(?:USD|EUR|GBP|CHF|JPY|CAD|AUD)"
AMOUNT = re.compile(rf"([-+(]?) ?({UNIT})? ?([-(]?) ?([\d.,' ]*\d\.?(?:[eE][-+]?\d{{1,3}})?) ?({UNIT})?([-)]?)")
_DIGITS = {  # by decimal mark; groups of two are India's
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(([{group} ']\d{{3}})+|(,\d\d)+,\d{{3}}))([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}


def is_amount(cell: str) -> bool:
    return bool(AMOUNT.fullmatch(cell))


def read_amount(cell: str, mark: str) -> Decimal | None:
    """A cell's number, if it is one where `mark` is the decimal mark."""
    found = AMOUNT.fullmatch(cell)
    if not found or not _DIGITS[mark].fullmatch(found[4]):
        return None
    sign = _SIGNS.get(found[1] + found[3] + found[6])
    if sign is None:
        return None
    digits = re.sub(rf"[^\deE+{mark}-]", "", found[4])
    return Decimal(sign + digits.replace(",", "."))
