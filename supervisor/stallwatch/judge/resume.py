"""Checks that a restarted job did resume. One that begins from step 0 will overwrite its checkpoints."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.model.progress import ProgressState
from stallwatch.model.run import Attempt, Incident, Pace

_SAYS_RESUMED = re.compile(r"\b(?:resum(?:ed|ing)|restored|loaded checkpoint|continuing training)\b", re.IGNORECASE)
_DENIES = re.compile(r"\b(?:not?|cannot|failed|without|scratch|none)\b|n't|(?:step|from|at):? 0\b", re.IGNORECASE)
_FIRST_STEPS = 3


def position_of_checkpoint(step: int | None, written: float, attempts: Sequence[Attempt], resets: bool) -> int | None:
    """Place a checkpoint on the job's own counter, erring early. The number in its name may be in other units."""
    points = [point for attempt in attempts for point in attempt.timeline]
    by_time = next((position for time, position in reversed(points) if time <= written), None)
    if step is None or resets or step < (by_time or 0) // 4:  # the log may count samples or tokens
        return by_time
    return step if not points or step <= max(position for _, position in points) + 1 else by_time


def without_epochs(attempt: Attempt) -> Attempt:
    """Correct the timeline of a count that runs through its epochs. In the first, it was thought to begin anew."""
    total = attempt.total
    return replace(attempt, timeline=[(time, (at - 1) % total + 1 if total else at) for time, at in attempt.timeline])


class ResumeCheck:
    """Checks an attempt's first steps against its checkpoint. If unsure, it assumes that the job resumed."""

    def __init__(
        self, expected: int | None, before: Incident | None, first_logged: int, pace: Pace, stated: int | None = None
    ) -> None:
        """With no `expected` position, only a trainer's own report counts. `stated` is the checkpoint's own step."""
        self.settled = False
        self.loaded = False  # the job has opened its checkpoint
        self.runs_through_epochs = False  # the count is known to, which a new attempt's first lines cannot show
        self.caveat = ""  # of a job that is left running, though it does not go on as it would have
        self._trainers_report: str | None = None
        self._expected, self._stated = expected, stated
        self._before = before
        self._beginning = max(_FIRST_STEPS, 2 * first_logged)
        self._sees_optimizer, self._step_seconds = pace.sees_optimizer, pace.step_seconds
        self._first_heading: int | None = None
        self._first: tuple[float, int] | None = None

    def trainer_starts_afresh(self, name: str, checkpoint: str) -> None:
        self._trainers_report = (
            f"the job's {name} trainer was given no checkpoint, though its folder holds {checkpoint}"
        )

    def observe(self, reading: ProgressState, optimizer_steps: int, log: str, now: float) -> str | None:
        """Check the latest reading. Returns the evidence if the job has begun again from step 0."""
        if self.runs_through_epochs:
            reading = replace(reading, position=reading.step, resets=False)
        position = reading.position
        if self._trainers_report and not self.settled:
            self.settled = True
            return self._trainers_report
        if self._expected is None:
            self.settled |= bool(position or optimizer_steps)
            return None
        # A resumed Trainer shows 0/N before it jumps.
        if self.settled or not position or self._is_first_heading(reading):
            return None
        self._first = self._first or (now, position)
        began, first = self._first
        if first > self._beginning or position >= self._expected - 1 or not self._comparable(reading, self._expected):
            self.settled, self.caveat = True, self._added_steps(reading, first)
            return None
        # A job that skips the batches it has already seen counts through them too: faster, and with no optimizer.
        if self._sees_optimizer:
            trains = optimizer_steps > 0
        else:
            trains = position > first and (now - began) / (position - first) >= (self._step_seconds or 0.0) / 2
        if not trains:
            return None
        self.settled = True
        if any(_SAYS_RESUMED.search(line) and not _DENIES.search(line) for line in log.splitlines()):
            self.caveat = "the job says that it resumed, but counts from the start, so it may train longer than planned"
            return None
        where = reading.step_name or f"step {position}"
        checkpoint = "the checkpoint that it opened" if self.loaded else "its checkpoint"
        if self._expected == self._stated:
            return f"the job is training at {where}, though {checkpoint} is of step {self._stated}"
        is_in_steps = not (reading.resets or (self._before and self._before.step_name))
        when = f"after at least {self._expected} steps" if is_in_steps else "later in its training"
        return f"the job is training at {where}, though {checkpoint} was saved {when}"

    def _is_first_heading(self, reading: ProgressState) -> bool:
        """Whether only an epoch has been announced so far, and the finer counter of the last attempt is yet to come."""
        if reading.unit == "step" or not self._before or self._before.total == reading.total:
            return False
        self._first_heading = self._first_heading or reading.position
        return reading.position == self._first_heading

    def _added_steps(self, reading: ProgressState, first: int) -> str:
        """Say so if the job has added its whole length to its checkpoint's step."""
        old, new = self._before.total if self._before else None, reading.total
        if not (old and new and 0 <= first - (new - old) <= self._beginning < new - old):
            return ""
        return f"the job's total rose from {old} to {new} at the restart, so it trains longer than planned"

    def _comparable(self, reading: ProgressState, expected: int) -> bool:
        before = self._before
        if before and before.total != reading.total:  # it counts the steps that are left
            return False
        per_epoch = before is not None and before.position != before.step
        if not reading.resets and not per_epoch:
            return True
        if reading.epoch is None or before is None:
            return False
        if per_epoch and not reading.total and before.first_epoch not in (None, reading.epoch):
            return False  # a count with no total looks the same in every epoch
        beyond = expected >= (reading.total or 0) if per_epoch else (before.epoch or 0) > reading.epoch
        # Within the first epoch, a job may load its state and still count its batches from 0, as bars often do.
        return beyond or not (self.loaded or "bar" in (reading.signal or ""))
