"""Turns a job's output into a ProgressState."""

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from stallwatch.model.progress import ProgressState
from stallwatch.progress.health import TrainingHealth
from stallwatch.progress.lines import LineSplitter
from stallwatch.progress.parse import parse_line
from stallwatch.progress.repeats import parse_lines
from stallwatch.progress.tracker import StepTracker

_DRAWN_BAR = re.compile(rb"\[[\d:]{5,10}[<,].*\](?:\s|\x1b\[A)*$")


class CounterSummary(Struct, frozen=True):
    name: str
    value: int
    total: int | None
    role: str  # a Role, or `ignored` for what may be a setting and never rose


class ProgressReader:
    """Reads one attempt's output. It does no I/O and keeps no clock."""

    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._splitters: defaultdict[int, LineSplitter] = defaultdict(LineSplitter)
        self._tracker = StepTracker()  # has seen complete lines only
        self.health = TrainingHealth()  # and so has this
        self._unfinished: dict[int, bytes] = {}  # by channel: the start of a line, taken as read for now
        self._reading = ProgressState()
        self._stale = False
        self._counter_bytes = 0
        # Advances that were reported for an unfinished line, and that the complete line did not confirm.
        self._withdrawn = (0, 0)

    def feed(self, data: bytes, channel: int = 0) -> None:
        """Take in more output, cut anywhere. Of a flood, only the newest lines and a sample are read."""
        splitter = self._splitters[channel]
        lines = splitter.split(data)
        for line, parsed in zip(lines, parse_lines(lines, self._patterns), strict=True):
            if self._tracker.update(parsed):
                self._counter_bytes += len(line) + 1
            self.health.see_line(parsed, self._tracker.streak, self._tracker.step)
        if lines:
            self._unfinished.pop(channel, None)
            self._stale = True
        if _DRAWN_BAR.search(splitter.tail[-700:]):
            self._take_tail(channel)

    def flush(self) -> None:
        """Read each unfinished line provisionally. It is read again when its end arrives."""
        for channel in self._splitters:
            self._take_tail(channel)

    def begin_script(self) -> None:
        """Note that what follows is another script's, so that an earlier heading is not of its counters."""
        self._tracker.forget_heading()

    def skip(self, channel: int = 0) -> None:
        """Note that bytes of this channel were dropped."""
        self._splitters[channel].mark_gap()

    @property
    def reading(self) -> ProgressState:
        if self._stale:
            now, last = self._with_unfinished().reading(), self._reading
            advances = max(last.advances, now.advances + self._withdrawn[0])
            step_advances = max(last.step_advances, now.step_advances + self._withdrawn[1])
            self._withdrawn = (advances - now.advances, step_advances - now.step_advances)
            self._reading = replace(
                now, advances=advances, step_advances=step_advances, counter_bytes=self._counter_bytes
            )
            self._stale = False
        return self._reading

    def other_counters(self) -> list[CounterSummary]:
        """Summarise the recent counters that are not taken for the step, oldest first."""
        tracker, summaries = self._with_unfinished(), []
        for each in tracker.counters.values():
            value, total = (each.value // 100, 100) if each.name.startswith("percentage:") else (each.value, each.total)
            if each is not tracker.step:
                summaries.append(CounterSummary(each.description, value, total, each.role if each.sure else "ignored"))
        return summaries

    def _with_unfinished(self) -> StepTracker:
        tracker = self._tracker
        for tail in self._unfinished.values():
            trial = tracker.fork()
            trial.update(parse_line(tail, self._patterns))
            if not _cut_short(tail, tracker, trial):
                tracker = trial
        return tracker

    def _take_tail(self, channel: int) -> None:
        tail = self._splitters[channel].tail
        if tail and tail != self._unfinished.get(channel):
            self._unfinished[channel] = tail
            self._stale = True


def _cut_short(tail: bytes, before: StepTracker, after: StepTracker) -> bool:
    """Whether a line seems to end mid-number: `step 1` after `step 1233` is the start of `step 1234`."""
    old, new = before.step, after.step
    if not (tail[-1:].isdigit() or tail.endswith((b"/", b",", b" "))):
        return False
    known = {counter.name for counter in before.counters.values()}
    if any(counter.name in known for key, counter in after.counters.items() if key not in before.counters):
        return not _DRAWN_BAR.search(tail)  # only its total is new, or missing
    return old is not None and new is not None and old.priority >= new.priority and new.value < old.value
