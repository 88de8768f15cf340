"""Counters, in words for people."""

from typing import Literal

from msgspec import Struct

from stallwatch.progress.counter import Counter
from stallwatch.progress.sighting import Role


class CounterSummary(Struct, frozen=True):
    name: str
    value: int
    total: int | None
    role: Role | Literal["ignored"]  # ignored: it may be a setting, and never rose


def summarise(counter: Counter) -> CounterSummary:
    value, total = counter.value, counter.total
    if counter.name.startswith("percentage:"):
        value, total = value // 100, 100  # it is kept in hundredths
    return CounterSummary(describe(counter), value, total, counter.role if counter.sure else "ignored")


def describe(counter: Counter) -> str:
    kind, _, label = counter.name.partition(":")
    if kind == "bar":
        return f"the progress bar '{label}'" if label else "the progress bar"
    if counter.name == "column:first":
        return "the first number on each line"
    if kind == "pattern":
        return f"the pattern {label}"
    if kind in ("count", "amount", "percentage"):
        return f"the {kind} after '{label}'" if label else f"the unnamed {kind}"
    return f"the '{label or kind}' {'column' if kind == 'column' else 'counter'}"
