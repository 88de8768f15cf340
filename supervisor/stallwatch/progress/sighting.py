"""What one line shows, before anything is known of the lines around it."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

# `unlabelled` is training or evaluation, as the counters around it will tell. `work` is a load, a download, a build.
Role = Literal["training", "evaluation", "saving", "work", "unlabelled"]


class Claim(IntEnum):
    """How good a counter's claim is to be the training step."""

    NONE = 0
    EPOCH = 1
    MICRO_STEP = 2
    BATCH = 3
    ITERATION = 4
    STEP = 5
    OPTIMIZER_STEP = 6
    PATTERN = 7


class Sighting(Struct):
    name: str  # the counter's own word, or KIND:LABEL for a bar, a count, an amount, a column or a pattern
    value: int
    total: int | None = None
    role: Role = "training"
    claim: Claim = Claim.NONE
    sure: bool = True  # otherwise it counts only once it has been seen to rise
    epoch: int | None = None
    per_epoch: bool = False  # its shape says that it starts again each epoch
    bar: bool = False
    fresh: bool = False  # the first drawing of a bar
    nested: bool = False  # drawn below another bar
    step_seconds: float | None = None
    rank: int | None = None  # of the process that printed it
