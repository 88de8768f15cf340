"""Tells the turns of a script's loop apart by its variables. Counting turns fails once a restarted script skips one."""

from __future__ import annotations

import sys

from . import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_MAX_VARIABLES, _MAX_LENGTH = 60, 300
_IS_FUNCTION = 1  # among a code object's flags


def describe() -> dict[str, int]:
    """Return short checksums of the numbers and strings in the job's own frames. A value may be a secret."""
    import zlib

    found: dict[str, int] = {}
    for frame in frames.chain(sys._getframe()):
        if not frames.is_jobs(frame.f_code):
            continue
        for name, value in _variables(frame):
            is_plain = type(value) is int or (type(value) is str and len(value) <= _MAX_LENGTH)
            if is_plain and len(found) < _MAX_VARIABLES and not (str(name).startswith("__") or str(name).isupper()):
                found[f"{frame.f_code.co_name}.{name}"] = zlib.crc32(ascii(value).encode()) & 0xFFFF
    return found


def _variables(frame: FrameType) -> list[tuple[str, object]]:
    if not frame.f_code.co_flags & _IS_FUNCTION or sys.version_info >= (3, 13):
        return list(frame.f_locals.items())
    # The frame keeps the dictionary that it fills. That is the one of `locals()`, and would outlast a `del model`.
    if not {"locals", "vars", "exec", "eval"}.isdisjoint(frame.f_code.co_names):
        return []
    copy = frame.f_locals
    found = list(copy.items())
    copy.clear()
    return found


def same_turn(own: dict[str, int], turns: list[dict[str, int]]) -> int | None:
    """Find the one of an earlier attempt's turns that `own` repeats. Only variables that differ in each turn count."""
    telling = [name for name in own if len({turn.get(name) for turn in turns} - {None}) == len(turns) > 1]
    alike = [index for index, turn in enumerate(turns) if any(turn[name] == own[name] for name in telling)]
    return alike[0] if len(alike) == 1 else None
