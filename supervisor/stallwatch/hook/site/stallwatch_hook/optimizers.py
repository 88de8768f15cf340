"""Reports optimizer steps, so that a torch job needs no readable log."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from time import monotonic

from . import channel, dynamo, frames, ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_REPORT_SECONDS = 0.25
# Each report wakes the relay. With a long deadline, they can be rarer once the resume has been checked.
_LATER_REPORT_SECONDS = 1.0 if os.environ.get("STALLWATCH_LONG_DEADLINE") == "1" else _REPORT_SECONDS
_EARLY_REPORTS = 20
_MARK = "_stallwatch_first_step"
_MAX_BEGINNINGS = 64

steps = 0
thread = get_ident()  # the one that trains
place: list[tuple[CodeType, int]] = []  # the stack of the latest step that was reported
_reports, _report_due = 0, float("-inf")
_beginnings = [0]  # the first steps of the optimizers after which no older one has stepped


def describe() -> dict[str, int]:
    """Return the count of steps, and as `began` after how many the present optimizers took over from others."""
    return {"step": steps, "began": _beginnings[-1]}


def _follow(optimizer: object) -> None:
    own = getattr(optimizer, "__dict__", {_MARK: 0})  # which torch neither pickles nor copies
    if _MARK not in own:
        own[_MARK] = steps
        _beginnings.append(steps)
        del _beginnings[1:-_MAX_BEGINNINGS]
    while _beginnings[-1] > own[_MARK]:
        _beginnings.pop()


def _count(optimizer: object) -> None:
    global steps, thread, place, _reports, _report_due
    _follow(optimizer)
    steps, thread = steps + 1, get_ident()
    if monotonic() >= _report_due:
        _reports, place = _reports + 1, frames.places(sys._getframe())
        _report_due = monotonic() + (_REPORT_SECONDS if _reports < _EARLY_REPORTS else _LATER_REPORT_SECONDS)
        rank = b',"rank":%d' % (ranks.rank() or 0) if _reports == 1 else b""
        channel.send(b'{"event":"optimizer","step":%d,"began":%d%s}' % (steps, _beginnings[-1], rank), timeout=0.0)


def count_steps(module: Any) -> None:
    module.register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: object, *_: object) -> None:
    if not dynamo.is_tracing():
        dynamo.call(_count, optimizer)
