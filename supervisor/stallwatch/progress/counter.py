"""One counter's history: whether a new value is a move, a new start, or the echo of a rank that lags."""

from msgspec import Struct

from stallwatch.progress.sighting import Claim, Role, Sighting

_MOST_RANKS = 512
_Point = tuple[int, int]  # epoch, value


class Counter(Struct):
    name: str
    role: Role
    claim: Claim
    bar: bool
    value: int  # the highest since it last started again
    total: int | None
    epoch: int | None
    per_epoch: bool
    sure: bool
    step_seconds: float | None = None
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
    # Its standing against the counter that is taken for the step.
    proven: bool = False  # a label or a loss shows that it counts training
    twin: bool = False  # the two count the same thing
    lead: int = 0  # moves since that one last moved
    alongside: bool = False  # both move, so it is no successor

    @classmethod
    def first_seen(cls, seen: Sighting, epoch: int | None) -> "Counter":
        """`epoch` is the one that earlier lines announced, if any."""
        inherits = seen.epoch is None and epoch is not None and (seen.bar or seen.claim == Claim.BATCH)
        inherits = inherits and seen.claim > Claim.EPOCH
        counter = cls(
            seen.name,
            seen.role,
            seen.claim,
            seen.bar,
            seen.value,
            seen.total,
            epoch if inherits else seen.epoch,
            seen.per_epoch or inherits,
            seen.sure,
            seen.step_seconds,
        )
        if seen.rank is not None:
            counter.by_rank[seen.rank] = (counter.epoch or 0, seen.value)
        return counter

    @property
    def finished(self) -> bool:
        return self.total is not None and self.value + (0 if self.bar else self.stride) >= self.total

    @property
    def resets(self) -> bool:
        if self.claim == Claim.EPOCH or self.passes:
            return True
        return self.epoch is not None and not self.continuous and self.claim != Claim.OPTIMIZER_STEP

    @property
    def position(self) -> int:
        if self.epoch is not None and (self.passes or (self.per_epoch and not self.continuous)):
            # Whether epochs count from 0 or 1 cannot be told after a resume. From 0 is the same in every attempt.
            return self.epoch * (self.total or self.longest_pass) + self.value
        return self.earlier_steps + self.value

    def see(self, seen: Sighting, announced_epoch: int | None) -> bool:
        """Take in a value, and say whether it is progress."""
        epoch = self._epoch_of(seen, announced_epoch)
        point, top = (epoch or 0, seen.value), (self.epoch or 0, self.value)
        own = None
        if seen.rank is not None and (seen.rank in self.by_rank or len(self.by_rank) < _MOST_RANKS):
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

    def _epoch_of(self, seen: Sighting, announced: int | None) -> int | None:
        if seen.epoch is not None:
            return seen.epoch
        if announced is None or self.claim <= Claim.EPOCH:
            return self.epoch
        # An old bar is redrawn after the next epoch's heading; a summary line at N/N is printed once an epoch.
        fell = seen.value < self.value and (self.epoch is not None or seen.value <= self.stride)
        if fell or (seen.value == self.value == self.total and not self.bar):
            return announced
        if self.epoch is not None and announced > self.epoch + 1 and seen.value > self.value:
            return announced
        return self.epoch

    def _starts_again(self, seen: Sighting, point: _Point, top: _Point) -> bool:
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

    def _start_again(self, seen: Sighting, point: _Point, top: _Point) -> None:
        from_the_start = seen.value <= 2 * self.stride
        if point[0] > top[0] or (from_the_start and point[0] == top[0] and (self.finished or self.total is None)):
            self.passes += 1
            self.earlier_steps += self.total or self.value
            self.longest_pass = max(self.longest_pass, self.value)
            self.continuous = False
        self.last_start = (top, point)
        self.rises = 0
        self.twin = False
        self.by_rank = {rank: at for rank, at in self.by_rank.items() if rank == seen.rank or point[0] > top[0]}
