"""Learns, line by line, which of a job's counters is the training step."""

import re
from copy import copy

from msgspec.structs import replace

from stallwatch.model.progress import Phase, ProgressState
from stallwatch.progress.counter import Counter, CounterMatch
from stallwatch.progress.losses import NanStreak
from stallwatch.progress.parse import ParsedLine
from stallwatch.progress.words import METRIC, Priority, Role, priority_of

_MAX_COUNTERS = 48
_MAX_TOTALS = 8
_HEADING_LINES = 12  # a heading is often followed by a few settings, then by the bar
_MOVES_TO_TAKE_OVER = 3
_BARE_LOSS = re.compile(r"-?\d+\.\d{2,}(?:e-\d+)?|nan")
_Key = tuple[str, int | None, str]


class StepTracker:
    """Follows the counters of one attempt's output. `step` is the one taken for the training step."""

    def __init__(self) -> None:
        self.counters: dict[_Key, Counter] = {}  # the least recently seen first
        self.step: Counter | None = None
        self._last_bar: Counter | None = None
        self._phase: Phase = "startup"
        self._advances = 0
        self._step_advances = 0
        self._totals: tuple[int, ...] = ()
        self._epoch: int | None = None  # as last announced on a line or a bar of its own
        self._epoch_is_heading = False  # that line measured nothing, and no pass has begun under it yet
        self._heading: tuple[Role, int] | None = None  # and the lines for which it still holds
        self._column: tuple[int, str] | None = None
        self._lone_losses: tuple[str, ...] = ()
        self.streak = NanStreak()

    def fork(self) -> "StepTracker":
        """Return a copy on which an unfinished line can be tried."""
        fork = copy(self)
        fork.streak = copy(self.streak)
        fork.counters = {}
        for key, counter in self.counters.items():
            clone = fork.counters[key] = copy(counter)
            clone.by_rank = dict(counter.by_rank)
            fork.step = clone if counter is self.step else fork.step
            fork._last_bar = clone if counter is self._last_bar else fork._last_bar
        return fork

    def reading(self) -> ProgressState:
        step = self.step
        return ProgressState(
            step=step.value if step else None,
            total=step.known_total if step else None,
            epoch=step.epoch if step and step.epoch is not None else self._epoch,
            position=step.position if step else None,
            resets=step.resets if step else False,
            phase=self._phase,
            advances=self._advances,
            step_advances=self._step_advances,
            signal=step.description if step else None,
            totals=self._totals,
            nan_streak=self.streak.length,
            step_seconds=step.step_seconds if step else None,
            unit=step.unit if step else "step",
            epoch_is_doubtful=bool(step and not self._knows_epoch_of(step)),
            step_is_doubtful=bool(step and step.is_doubtful),
        )

    def forget_heading(self) -> None:
        self._epoch_is_heading = False

    def _knows_epoch_of(self, step: Counter) -> bool:
        """An epoch on another line may sum up the pass before, or be left from an earlier training."""
        is_under_heading = step.is_headed and step.epoch == self._epoch
        has_none = step.epoch is None and self._epoch is None
        return has_none or step.has_own_epoch or step.priority == Priority.EPOCH or is_under_heading

    def update(self, line: ParsedLine) -> bool:
        """Take in a line, and return whether it is progress."""
        self._column = line.column or self._column
        matches = self._read_row(line.row) if line.row else line.matches
        advances = self._advances
        for match in matches:
            if line.evaluation_loss and self._counts_evaluation(match):
                match = replace(match, role="evaluation")
            self._see_counter(match, line)
        if line.heading:
            self._heading = (line.heading, 1 if line.heading == "work" else _HEADING_LINES)
        elif self._heading:
            role, left = self._heading
            self._heading = (role, left - 1) if left > 1 and line.loss is None else None
        if line.overflow:
            self.streak.see_overflow()
        elif line.loss is not None and not any(match.role == "evaluation" for match in matches):
            # A line that names only the epoch may be printed at every step.
            alone = all(match.priority == Priority.EPOCH and not match.bar for match in matches)
            self.streak.see_loss(line.loss, None if alone else self._advances)
            if alone:
                self._see_lone_loss(line, counted=self._advances > advances)
        return self._advances > advances

    def _counts_evaluation(self, seen: CounterMatch) -> bool:
        """Whether a count beside an evaluation's loss is its own, and not the step at which it is made."""
        step = self.step
        if not (step and step.proven and step.name == seen.name and step.priority > Priority.EPOCH) or seen.bar:
            return False
        running = self._phase == "evaluation" and (seen.name, seen.total, "evaluation") in self.counters
        return running or (seen.value < step.value and seen.epoch == step.epoch)

    def _read_row(self, row: list[str]) -> list[CounterMatch]:
        place, name = self._column or (0, "first")
        if place >= len(row) or not row[place].isdecimal():
            return []
        seen = CounterMatch(f"column:{name}", int(row[place]), priority=priority_of(name))
        if self._column:
            return [seen]
        # `print(i, loss)`. Nothing marks it as a step, so it is followed only where there is nothing better.
        seen.priority, seen.sure = Priority.MICRO_STEP, False
        index_and_loss = len(row) == 2 and _BARE_LOSS.fullmatch(row[1])
        return [seen] if index_and_loss and (self.step is None or self.step.name == seen.name) else []

    def _see_counter(self, seen: CounterMatch, line: ParsedLine) -> None:
        key = (seen.name, seen.total, "" if seen.role in ("training", "unlabelled") else seen.role)
        counter = self.counters.pop(key, None)
        before = None
        if counter is None:
            counter = Counter.first_seen(seen, self._epoch)
            if seen.per_epoch and counter.epoch is None:  # so the `Epoch: 0` before it was no setting
                self._epoch = counter.epoch = self._unproven_epoch()
            if counter.role == "unlabelled":
                counter.role = self._infer_role(seen)
                counter.announced = counter.role == "evaluation" and line.evaluation_loss
            elif counter.role == "training" and seen.bar and seen.epoch is None and self._evaluation_is_due():
                counter.role, counter.announced = "evaluation", True
            elif counter.role == "work":
                self._drop_if_renamed(seen)
            moved = seen.sure
            if len(self.counters) >= _MAX_COUNTERS:
                del self.counters[next(old for old, each in self.counters.items() if each is not self.step)]
        else:
            before = counter.value
            moved = counter.update(seen, self._epoch)
            # What may be a setting has to rise, not merely differ.
            moved = (moved and (counter.sure or counter.value > before)) or (seen.sure and not counter.sure)
        self.counters[key] = counter
        counter.in_banner &= seen.in_banner
        self._follow_headings(counter, seen, line, before)
        if seen.role == "training" and (line.loss is not None or seen.bar) and not counter.announced:
            counter.role, counter.proven = "training", True
        if not moved:
            return
        counter.sure = True
        self._advances += 1
        self._heading = None
        if counter.bar:
            self._last_bar = counter
        if counter.role == "training":
            self._see_training(counter, before)
        elif self._phase != "startup" and counter.role in ("evaluation", "saving"):
            self._phase = "evaluation" if counter.role == "evaluation" else "saving"

    def _unproven_epoch(self) -> int | None:
        epochs = (each for each in reversed(self.counters.values()) if each.priority == Priority.EPOCH)
        return next((each.value for each in epochs), None)

    def _follow_headings(self, counter: Counter, seen: CounterMatch, line: ParsedLine, before: int | None) -> None:
        """Note whether the counter's epoch is on its own line, or in a heading that came just before its pass."""
        if counter.role != "training" or counter.value == before:
            return
        if counter.priority == Priority.EPOCH:
            self._epoch_is_heading = not (seen.bar or line.loss is not None or METRIC.search(line.lowered))
            return
        counter.has_own_epoch = seen.epoch is not None
        if before is None or counter.value < before:
            counter.is_headed = self._epoch_is_heading and (before is None or counter.is_headed)
        elif counter.finished:  # an old bar may be drawn once more after the next heading
            return
        self._epoch_is_heading = False

    def _drop_if_renamed(self, work: CounterMatch) -> None:
        """Forget a first bar that was drawn empty, if it now has a label which shows that it is no training."""
        step = self.step
        untried = step and step is self._last_bar and not (step.value or step.moves or step.proven)
        if step and untried and work.bar and work.priority == Priority.NONE and work.total == step.total:
            self.counters = {key: each for key, each in self.counters.items() if each is not step}
            self.step, self._phase, self._totals = None, "startup", self._totals[:-1]

    def _evaluation_is_due(self) -> bool:
        return bool(self.step and self.step.finished and self._heading and self._heading[0] == "evaluation")

    def _infer_role(self, seen: CounterMatch) -> Role:
        """Decide what a new counter with no label is."""
        step = self.step
        if self._heading:
            return self._heading[0]
        if step is None or step.priority == Priority.EPOCH or seen.value == step.value > 0:
            return "training"
        if seen.nested:
            # Under a short bar that has yet to move, it is the batches of an epoch.
            inner = step.bar and not step.moves and (step.total or 0) < (seen.total or 0)
            if inner:
                step.priority, self._epoch = Priority.EPOCH, step.value
            return "training" if inner else "evaluation"
        if not step.moves and not step.value:
            return "training"
        return "training" if step.finished and not (step.proven or step.passes) else "evaluation"

    def _see_training(self, counter: Counter, before: int | None) -> None:
        self._phase = "training"
        if counter.priority == Priority.EPOCH:
            self._epoch = counter.value
        elif counter.bar and counter.total and self._totals[-1:] != (counter.total,):
            self._totals = (*self._totals, counter.total)[-_MAX_TOTALS:]
        step = self.step
        if step and step is not counter:
            counter.moves_ahead += 1
            if not _displaces(counter, step, before):
                return
            step.concurrent = step.concurrent or step.moves > 0
            if counter.passes and step.bar and not step.proven and (step.total or 0) < (counter.total or 0):
                step.role = "evaluation"  # the short bar between two epochs
        self.step = counter
        for other in self.counters.values():
            other.concurrent = other.concurrent or (other.moves_ahead > 0 and other is not counter)
            other.moves_ahead = 0
        if step is None or step is counter or step.value != counter.value:
            self._step_advances += 1
            self.streak.see_steps(max(0, counter.value - before) if before is not None else 0)

    def _see_lone_loss(self, line: ParsedLine, counted: bool) -> None:
        """Credit a loss on a line of its own to the running bar. A new loss is progress in itself."""
        bar, step = self._last_bar, self.step
        if bar and bar.priority > Priority.EPOCH and bar.value and not bar.finished:
            if bar.role != "training" and (step is None or step.finished or step.priority == Priority.EPOCH):
                bar.role, bar.proven = "training", True
                self._see_training(bar, None)
            bar.proven = bar.role == "training"
        mark = f"{line.loss} {line.epoch_fraction}"
        if mark in self._lone_losses:
            return
        if not counted and (self._lone_losses or line.epoch_fraction is not None):
            self._advances += 1
            if step is None and (line.epoch_fraction is not None or len(self._lone_losses) >= 2):
                self._phase = "training"
        self._lone_losses = (*self._lone_losses, mark)[-16:]


def _displaces(rival: Counter, step: Counter, before: int | None) -> bool:
    """Whether a training counter that has just moved from `before` should replace the one taken for the step."""
    if rival.priority == Priority.EPOCH < step.priority < Priority.PATTERN:
        # A count that stands still for whole epochs, at 0 or with no loss, was of something else.
        doubtful = not (step.passes or (step.proven and step.value))
        return rival.proven and doubtful and rival.moves_ahead >= _MOVES_TO_TAKE_OVER
    if {rival.priority, step.priority} & {Priority.PATTERN, Priority.EPOCH}:
        return rival.priority >= step.priority
    if rival.value == step.value > 0 or 0 < (before or 0) < step.value < rival.value:
        rival.duplicate = step.duplicate = True
        for one, twin in ((rival, step), (step, rival)):
            one.twin_total = None if twin.resets else twin.total
    if rival.duplicate and step.duplicate:
        return rival.value > step.value or (rival.value == step.value and step.total is None)
    if rival.name == step.name:
        return rival.bar or rival.proven >= step.proven or rival.moves_ahead >= _MOVES_TO_TAKE_OVER
    if step.bar and step.moves and not step.finished and not rival.bar and rival.value < step.value and not rival.total:
        return False  # lines that a buffer held back
    return _outranks(rival, step)


def _outranks(rival: Counter, step: Counter) -> bool:
    """Whether, of two counters that count different things, the rival has the better evidence of being the step."""
    outlasts = rival.moves_ahead >= _MOVES_TO_TAKE_OVER and not rival.concurrent
    if step.total and not (step.bar or rival.total or rival.proven or rival.priority >= Priority.OPTIMIZER_STEP):
        return outlasts
    untried = not step.moves and not (step.proven and step.priority > rival.priority)
    if untried or (step.finished and not step.resets):
        return rival.proven >= step.proven or rival.bar or rival.moves > 0
    if rival.priority > step.priority and rival.proven >= step.proven:
        return not step.bar or step.resets or rival.value > step.value
    return outlasts or (rival.proven > step.proven and not step.bar)
