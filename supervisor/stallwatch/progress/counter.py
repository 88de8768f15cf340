"""A counter as one line shows it, and its history over many lines."""

from msgspec import Struct
from msgspec.structs import asdict

from stallwatch.progress.words import Priority, Role

_MAX_RANKS = 512
MAX_STAGES = 9
_Point = tuple[int, int]  # epoch, value


class CounterMatch(Struct):
    """A counter's value on one line, read without regard to other lines."""

    name: str  # the counter's own word, or KIND:LABEL for a bar, a count, an amount, a column or a pattern
    value: int
    total: int | None = None
    role: Role = "training"
    priority: Priority = Priority.NONE
    sure: bool = True  # otherwise it counts only once it has been seen to rise
    epoch: int | None = None
    per_epoch: bool = False  # its shape says that it starts again each epoch
    bar: bool = False
    fresh: bool = False  # the first drawing of a bar
    nested: bool = False  # drawn below another bar
    step_seconds: float | None = None
    rank: int | None = None  # of the process that printed it
    word: str | None = None  # what the job has before the value, where `name` is not its own word
    in_banner: bool = False  # between rules and with no measurement, as stages are announced


class Counter(CounterMatch):
    """A counter's first match and its history since. `value` is the highest since it last started again."""

    moves: int = 0
    stride: int = 1  # the last rise
    rises: int = 0  # since it last started again
    passes: int = 0  # times that it ran to its end and started again
    earlier_steps: int = 0  # in those passes
    longest_pass: int = 0
    continuous: bool = False  # it went on rising across an epoch's end
    low: _Point | None = None  # values below `value`, which may be a new start
    low_rises: int = 0
    last_start: tuple[_Point, _Point] | None = None  # from where to where
    by_rank: dict[int, _Point] = {}
    has_own_epoch: bool = False  # on its latest line
    is_headed: bool = False  # each of its passes has followed an epoch's heading
    # How it compares with the counter that is taken for the step.
    proven: bool = False  # a label or a loss shows that it counts training
    announced: bool = False  # a heading or its first loss said that it evaluates, so a later loss proves nothing
    duplicate: bool = False  # the two count the same thing
    twin_total: int | None = None  # the total of that duplicate
    moves_ahead: int = 0  # moves since that one last moved
    concurrent: bool = False  # both move, so this one does not replace that one

    @classmethod
    def first_seen(cls, seen: CounterMatch, announced_epoch: int | None) -> "Counter":
        """Start a history. A bar or a batch count with no epoch of its own takes the one that was last announced."""
        counter = cls(**asdict(seen))
        may_inherit = seen.priority > Priority.EPOCH if seen.bar else seen.priority == Priority.BATCH
        if may_inherit and seen.epoch is None and announced_epoch is not None:
            counter.epoch, counter.per_epoch = announced_epoch, True
        if seen.rank is not None:
            counter.by_rank[seen.rank] = (counter.epoch or 0, seen.value)
        return counter

    @property
    def finished(self) -> bool:
        return self.total is not None and self.value + (0 if self.bar else self.stride) >= self.total

    @property
    def known_total(self) -> int | None:
        """Its own total, or that of a bar which counts the same steps."""
        return self.total or (self.twin_total if self.value <= (self.twin_total or 0) else None)

    @property
    def resets(self) -> bool:
        if self.priority == Priority.EPOCH or self.passes:
            return True
        return self.epoch is not None and not self.continuous and self.priority != Priority.OPTIMIZER_STEP

    @property
    def is_doubtful(self) -> bool:
        """Whether it may number stages, or its latest line is from the first epoch of another training."""
        may_begin_again = self.low is not None and self.low[0] <= 1 and self.low[0] < (self.epoch or 0) - 1
        return may_begin_again or (self.in_banner and self.value <= MAX_STAGES)

    @property
    def unit(self) -> str:
        if self.priority != Priority.EPOCH:
            return "step"
        return next((word for word in ("episode", "round", "generation") if word in self.name.lower()), "epoch")

    @property
    def position(self) -> int:
        if self.epoch is not None and (self.passes or (self.per_epoch and not self.continuous)):
            # Whether epochs count from 0 or 1 cannot be told after a resume. From 0 is the same in every attempt.
            return self.epoch * (self.total or self.longest_pass) + self.value
        return self.earlier_steps + self.value

    @property
    def description(self) -> str:
        kind, _, label = (self.name if self.word is None else f"count:{self.word}").partition(":")
        if kind == "bar":
            return f"the progress bar '{label}'" if label else "the progress bar"
        if self.name == "column:first":
            return "the first number on each line"
        if kind == "pattern":
            return f"the pattern {label}"
        if kind in ("count", "amount", "percentage"):
            return f"the {kind} after '{label}'" if label else f"the unnamed {kind}"
        return f"the '{label or kind}' {'column' if kind == 'column' else 'counter'}"

    def update(self, seen: CounterMatch, announced_epoch: int | None) -> bool:
        """Record a value. Return whether it is progress: a rise or a new start, but no repeat by a rank that lags."""
        epoch = self._epoch_of(seen, announced_epoch)
        point, top = (epoch or 0, seen.value), (self.epoch or 0, self.value)
        if seen.rank is not None and (seen.rank in self.by_rank or len(self.by_rank) < _MAX_RANKS):
            own, self.by_rank[seen.rank] = self.by_rank.get(seen.rank), point
            if own == point:
                return False
            if point <= top and len(self.by_rank) > 1 and (own is None or own < point) and self.low is None:
                return own is not None and point < top  # a rank that is catching up
        self.per_epoch = self.per_epoch or seen.per_epoch
        if point == top:
            self.epoch, self.low = epoch, None
            return False
        if point > top and seen.value == self.value and self.rises and not (self.passes or self.finished):
            self.continuous = self.epoch is not None  # one epoch's last step is the next one's first
        elif point > top and seen.value > self.value:
            self.continuous = self.continuous or (self.epoch is not None and point[0] > top[0] and not self.passes)
            self.stride = seen.value - self.value
            self.rises += 1
        elif point > top or self._starts_again(seen, point, top):
            self._start_again(seen, point, top)
        else:
            return False
        self.value, self.epoch, self.low = seen.value, epoch, None
        self.step_seconds = seen.step_seconds or self.step_seconds
        self.moves += 1
        return True

    def _epoch_of(self, seen: CounterMatch, announced: int | None) -> int | None:
        if seen.epoch is not None:
            return seen.epoch
        if announced is None or self.priority <= Priority.EPOCH:
            return self.epoch
        # An old bar is redrawn after the next epoch's heading; a summary line at N/N is printed once an epoch.
        fell = seen.value < self.value and (self.epoch is not None or seen.value <= self.stride)
        if fell or (seen.value == self.value == self.total and not self.bar):
            return announced
        if self.epoch is not None and announced > self.epoch + 1 and seen.value > self.value:
            return announced
        return self.epoch

    def _starts_again(self, seen: CounterMatch, point: _Point, top: _Point) -> bool:
        if seen.fresh:
            # Lightning empties its bar before it renames it for the next epoch.
            return not (self.finished and seen.epoch is not None and seen.epoch == self.epoch)
        if self.low is None or point < self.low:
            self.low, self.low_rises = point, 0
        elif point > self.low:
            self.low, self.low_rises = point, self.low_rises + 1
        if self.last_start == (top, point) and self.rises < 2 + (seen.value > self.stride):
            return False  # stuck ranks that take turns
        far = point[0] < top[0] - 1 or self.value - seen.value > 3 * self._usual_stride()
        if seen.value <= self._usual_stride() and point[0] == top[0] and (far or self.rises >= 2):
            return far or self.finished or seen.value <= min(1, self.value - 2)
        return self.low_rises >= (1 if far else 2)

    def _usual_stride(self) -> int:
        # One leap, as after a resume, is no stride.
        return self.stride if self.rises >= 2 or self.passes else 1

    def _start_again(self, seen: CounterMatch, point: _Point, top: _Point) -> None:
        from_the_start = seen.value <= 2 * self.stride
        if point[0] > top[0] or (from_the_start and point[0] == top[0] and (self.finished or self.total is None)):
            self.passes += 1
            self.earlier_steps += self.total or self.value
            self.longest_pass = max(self.longest_pass, self.value)
            self.continuous = False
        self.last_start = (top, point)
        self.rises = 0
        self.duplicate = False
        self.by_rank = {rank: at for rank, at in self.by_rank.items() if rank == seen.rank or point[0] > top[0]}
