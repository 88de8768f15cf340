"""Lists the checkpoints under a folder, each with its verdict. Changes nothing."""

from collections.abc import Iterable

from stallwatch.checkpoints import names
from stallwatch.checkpoints.model import Checkpoint
from stallwatch.checkpoints.search import find_series
from stallwatch.checkpoints.series import Series
from stallwatch.policy.model import Checkpoints

_DEFAULTS = Checkpoints()


def scan(directory: str, settings: Checkpoints = _DEFAULTS) -> list[Checkpoint]:
    """Oldest first, by step. An export or an unknown shape with no step is listed only if there is nothing else."""
    found: list[Checkpoint] = []
    for candidates in find_series([directory], settings):
        series = Series(candidates, settings)
        found += map(series.judge, series.saves)
    checkpoints = [one for one in found if one.format not in ("export", "unknown") or one.step is not None]
    return sorted(checkpoints or found, key=age)


def latest(checkpoints: Iterable[Checkpoint]) -> Checkpoint | None:
    return max((checkpoint for checkpoint in checkpoints if checkpoint.resumable), key=age, default=None)


def age(checkpoint: Checkpoint) -> tuple[int, bool, float, str]:
    """At one step, a numbered name ranks above last.ckpt, which the next save overwrites."""
    step = -1 if checkpoint.step is None else checkpoint.step
    is_stable = not names.LATEST.search(checkpoint.path.rpartition("/")[2])
    return step, is_stable, checkpoint.modified, checkpoint.path
