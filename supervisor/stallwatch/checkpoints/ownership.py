"""Tells this run's checkpoints from those that were there before it, and from a neighbour's."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from stallwatch.checkpoints import names
from stallwatch.checkpoints.inspection import CheckpointInspection
from stallwatch.checkpoints.search import find_series
from stallwatch.checkpoints.series import Save
from stallwatch.checkpoints.writes import Writes
from stallwatch.model.checkpoints import Checkpoint, Inventory
from stallwatch.model.policy import Checkpoints
from stallwatch.model.run import Attempt
from stallwatch.model.saves import WrittenPath

_CLOCK_SKEW = 120.0  # between this host and a file server


class Claims(NamedTuple):
    """What a run knows of its own saves."""

    writes: Writes
    is_blind: bool = False  # no hook runs in the job, so most of its saves go unseen
    earlier_trainings: Collection[str] = ()
    protected: str | None = None  # the checkpoint that stays the choice until another `supersedes` it
    supersedes: Callable[[Checkpoint], bool] = lambda _: True
    idle: Sequence[tuple[float, float]] = ()  # the spans of time in which no job of the run ran
    has_saved_nothing: bool = False  # the hook has seen its first rank train, and has seen no save

    def time_of_save(self, modified: float) -> float:
        """Give one time to all that is dated when no job ran: it was copied, and the numbers must order it."""
        return next((start for start, end in self.idle if start < modified < end), modified)


def idle_spans(attempts: Sequence[Attempt]) -> list[tuple[float, float]]:
    starts = [*(each.started for each in attempts[1:]), math.inf]
    ends = [each.ended for each in attempts]
    return [(end + _CLOCK_SKEW, start - _CLOCK_SKEW) for end, start in zip(ends, starts, strict=False) if end]


def claimed(new: Mapping[Save, WrittenPath | None], settings: Checkpoints, claims: Claims) -> set[Save]:
    """Of the saves that appeared during the run, each with the sign that the job wrote it, return the job's own."""
    proven, is_blind = {save for save, writer in new.items() if writer}, claims.is_blind
    if claims.has_saved_nothing and not settings.adopt:  # in these formats, the hook would have seen a save
        new = {save: writer for save, writer in new.items() if writer or not _has_state_file(save)}
    is_users_word = settings.dir != "auto" or bool(settings.glob or settings.marker or settings.command)
    if not (is_blind or is_users_word):
        return proven
    homes = {save.candidate.directory for save in proven or new}
    if not (proven or is_users_word) and len(homes) > 1:
        return set()
    # The hook has seen the job write such saves, so it would have seen these as well.
    seen = set() if is_blind else {_shape(save) for save in proven}
    stems = {names.series_of(save.candidate.name) for save in proven}
    lookalikes = {save for save in new if _shape(save) in seen and names.series_of(save.candidate.name) not in stems}
    return {save for save in new if save.candidate.directory in homes} - lookalikes


def _has_state_file(save: Save) -> bool:
    return any(map(names.is_state_file, save.inspection.files))


def _shape(save: Save) -> tuple[object, ...]:
    """Return what two jobs of one script have in common, whatever names they give their saves."""
    candidate = save.candidate
    kind = os.path.splitext(names.conventional(candidate.name))[1] if candidate.members else candidate.layout.name
    return kind, save.number is None, *(bool(word.search(candidate.name)) for word in (names.BEST, names.LATEST))


def inventory(directories: Sequence[str], settings: Checkpoints) -> Inventory:
    """List what is there now, reading no file. Unlike a start time, this needs no agreement between clocks."""
    modified = {
        os.path.realpath(path): CheckpointInspection(candidate.path, candidate.members).modified
        for series in find_series(directories, settings)
        for candidate in series
        for path in candidate.paths
    }
    return Inventory([os.path.realpath(directory) for directory in directories], modified)


def is_ours(path: str, written: float, since: float | None, before: Inventory | None) -> bool:
    """Whether this run wrote what has the mtime `written` in the checkpoint at `path`."""
    if since is None:
        return True
    real = os.path.realpath(path)
    if before is not None and real in before.modified:
        return written > before.modified[real]
    if before is not None and any(is_within(real, directory) for directory in before.directories):
        return True
    return written >= (math.floor(since) if written.is_integer() else since)  # some file systems keep only seconds


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")
