"""Learns a job's pace, and turns it into a deadline."""

from collections import deque
from statistics import median

from stallwatch.model.policy import Stall
from stallwatch.model.run import Pace
from stallwatch.system.durations import format_duration

MARGIN = 5
UNSAVED_SHARE = 0.1
LONGEST_FOR_UNSAVED = 480.0
LONG_DEADLINE = 60.0  # from here on, a second or two do not matter to a verdict
SLOWDOWN = 2.0
OPEN_WAIT_FACTOR = 10  # of stall.min. Ten minutes is NCCL's own timeout, so we are no later than no supervisor.
_REMEMBERED = 64
_ENOUGH = 8


def deadline_for(stall: Stall, pace: Pace, phase: str, unsaved: float) -> tuple[float, str]:
    """Return how long a job may be frozen, and where that figure comes from."""
    if phase == "startup":
        return stall.startup, "stall.startup"
    if stall.after is not None:
        return stall.after, "stall.after"
    pause = max(pace.longest_pause.get(phase, 0.0), pace.longest_pause.get("training", 0.0))
    gap = pace.gap_seconds or 0.0
    return max(
        (stall.min, "stall.min"),
        (MARGIN * pause, f"{MARGIN} times its longest healthy pause, {format_duration(pause)}"),
        (MARGIN * gap, f"{MARGIN} times its usual {format_duration(gap)} between signs of progress"),
        (min(UNSAVED_SHARE * unsaved, LONGEST_FOR_UNSAVED), f"{format_duration(unsaved)} of work is unsaved"),
        key=lambda candidate: candidate[0],
    )


def open_limit_for(stall: Stall, pace: Pace, deadline: tuple[float, str], is_grace: bool) -> tuple[float, str]:
    """Return how long an open wait may last, and why. `is_grace`: the deadline is one for start-up or storage."""
    if stall.outside is not None:
        return deadline if is_grace and deadline[0] > stall.outside else (stall.outside, "stall.outside")
    if stall.after is not None:
        return deadline
    return max(
        (OPEN_WAIT_FACTOR * stall.min, "stall.outside"),
        (MARGIN * pace.longest_wait, f"{MARGIN} times its longest healthy wait, {format_duration(pace.longest_wait)}"),
        deadline,
        key=lambda candidate: candidate[0],
    )


class PaceLearner:
    """Learns one attempt's pauses and step times into the run's `Pace`. Times are on the judge's clock."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._gaps: deque[float] = deque(maxlen=_REMEMBERED)
        self._steps: deque[float] = deque(maxlen=_REMEMBERED)
        self._last: tuple[float, int] | None = None
        self._slow_since: float | None = None
        self._slow: deque[float] = deque(maxlen=_REMEMBERED)
        self._normal_in_a_row = 0

    def paused_for(self, phase: str, seconds: float) -> None:
        """Record that the job looked frozen for this long, and then went on."""
        if seconds > self._pace.longest_pause.get(phase, 0.0):
            self._pace.longest_pause = {**self._pace.longest_pause, phase: round(seconds, 2)}

    def progressed_after(self, gap: float) -> None:
        self._gaps.append(gap)
        # One early gap may be a compile, which says nothing of the pace.
        if len(self._gaps) >= 3:
            self._pace.gap_seconds = median(self._gaps)

    def reached(self, position: int, now: float) -> None:
        last, self._last = self._last, (now, position)
        if last is None or last[1] == 0 or position <= last[1]:  # from 0, a resumed bar jumps
            return
        seconds, usual = (now - last[0]) / (position - last[1]), self._pace.step_seconds
        if usual and len(self._steps) >= _ENOUGH and seconds >= SLOWDOWN * usual:
            self._slow.append(seconds)
            self._slow_since = last[0] if self._slow_since is None else self._slow_since
            self._normal_in_a_row = 0
            return
        self._normal_in_a_row += 1
        if self._normal_in_a_row >= 2:
            self._slow_since = None
            self._slow.clear()
        self._steps.append(seconds)
        self._pace.step_seconds = median(self._steps)

    def slowdown(self, now: float, lasting: float) -> str | None:
        """Report, once, that steps have been slow for `lasting` seconds. The slow pace is then the usual one."""
        usual = self._pace.step_seconds
        if self._slow_since is None or usual is None or now - self._slow_since < lasting or len(self._slow) < _ENOUGH:
            return None
        since, self._slow_since = self._slow_since, None
        self._steps, self._slow = self._slow, deque(maxlen=_REMEMBERED)
        self._pace.step_seconds = slow = median(self._steps)
        return f"for {format_duration(now - since)} a step has taken {slow:.3g} s, against {usual:.3g} s before"
