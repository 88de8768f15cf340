"""What the job's output has shown so far."""

from typing import Literal

from msgspec import Struct

Phase = Literal["startup", "training", "evaluation", "saving"]


class ProgressState(Struct, frozen=True, omit_defaults=True):
    step: int | None = None  # the last training step as printed; 0 for a training bar at 0/N
    total: int | None = None
    epoch: int | None = None
    # Steps since the start of training, comparable between attempts even where the counter resets each epoch.
    position: int | None = None
    resets: bool = False  # the counter may start again each epoch, so `position` may not be in true steps
    phase: Phase = "startup"  # from the counter that moved last; startup until training begins
    advances: int = 0  # grows whenever any progress counter moves, training or not
    step_advances: int = 0  # grows whenever the training step moves
    counter_bytes: int = 0  # the size of all the lines on which a counter has moved
    signal: str | None = None  # the counter taken for the step, in words
    totals: tuple[int, ...] = ()  # the last few totals of training bars, oldest first
    nan_streak: int = 0  # losses in a row that were not finite
    step_seconds: float | None = None  # where the step is a bar that shows its rate
    unit: str = "step"  # or "epoch", "round" and the like, where the job counts nothing finer
    # Such a number still serves to compare attempts, but is not told to the user.
    epoch_is_doubtful: bool = False  # it is from a line that may be about another pass
    step_is_doubtful: bool = False  # it may number the job's stages, or be left from an earlier training

    @property
    def stated_epoch(self) -> int | None:
        return None if self.epoch_is_doubtful else self.epoch

    @property
    def step_name(self) -> str:
        """Say how far the job is, where "step N" would mislead. Otherwise it is empty."""
        count = f"{self.unit} {self.step}" + (f"/{self.total}" if self.total else "")
        if self.step is None or self.step_is_doubtful or not self.resets:
            return ""
        if self.unit != "step":
            return count
        return f"{count} of its latest pass" if self.stated_epoch is None else f"{count} in epoch {self.epoch}"
