"""Numbers as logs spell them."""

import re

INTEGER = r"(?:\d{1,3}(?:[,_]\d{3}){1,5}(?!\d)|\d{1,18})"
# 524M, 1.57G, 4.2 MB, 12k
AMOUNT = rf"{INTEGER}(?:\.\d{{1,6}})?(?: ?[kKMGT]i?B|[kKMGT](?![a-zA-Z])|k(?=it))?"

_AMOUNT = re.compile(r"([\d,_.]+) ?([kKMGT]?)")
_SCALES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}


def amount(text: str) -> int:
    """The value of a match of INTEGER or AMOUNT."""
    if text.isdecimal():
        return int(text)
    digits, scale = _AMOUNT.findall(text)[0]
    return round(float(digits.replace(",", "").replace("_", "")) * _SCALES[scale])


def total_of(text: str | None) -> int | None:
    return amount(text) or None if text and text[0].isdecimal() else None
