"""Tells the folds, trials and stages of one job apart, and ranks the checkpoints within one of them."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.checkpoints import names
from stallwatch.checkpoints.scan import age
from stallwatch.model.checkpoints import Checkpoint
from stallwatch.model.saves import FinishedTraining, ProtectedCheckpoint, WrittenPath

_EPOCH_DIRECTORY = r"(?i)/(epoch|ep)[-_=]?\d+/[^/]*$"  # the steps in it may count from the start of the epoch


class SeriesSummary(NamedTuple):
    """The two ends of a series that holds training state."""

    latest: Checkpoint
    first_written: float
    first_step: int | None
    writer: WrittenPath | None


def training_of(path: str) -> str:
    """Name the training that a checkpoint is of: its directory, with any fold or trial in its own name."""
    directory, name = os.path.split(path)
    return os.path.join(directory, names.trial_of(name)).rstrip("/")


def describe(training: str, cwd: str) -> str:
    """Name a training for the user. Its fold or trial may be a part of its files' names, and no directory."""
    directory, name = os.path.split(os.path.relpath(training, cwd))
    if not names.trial_of(name):
        return f"the training in {os.path.join(directory, name)}"
    return f"the training of {name} in {directory}" if directory else f"the training of {name}"


def recency(checkpoint: Checkpoint) -> tuple[float, tuple[int, bool, float, str]]:
    """Sort key, newest last. Numbers only break ties, and order what an earlier run wrote."""
    return checkpoint.written, age(checkpoint)


def is_behind(one: Checkpoint, other: Checkpoint | ProtectedCheckpoint | FinishedTraining) -> bool | None:
    """Whether the first has the lower count. None if the two do not count alike."""
    if one.step is None or other.step is None or one.step_is_exact != other.step_is_exact:
        return None
    return one.step < other.step


def are_apart(one: SeriesSummary, other: SeriesSummary) -> bool:
    """Whether two series are of different trainings, and not of one training or its repetition by a restart."""
    earlier, later = sorted((one, other), key=lambda each: recency(each.latest))
    old, new = earlier.latest, later.latest
    if earlier.writer and later.writer:
        if len({earlier.writer.stage, later.writer.stage} - {None}) == 2:
            return True
        if earlier.writer.attempt != later.writer.attempt:  # many jobs name a new directory at each start
            return False
    trials = {names.trial_of(old.path), names.trial_of(new.path)}
    if len(trials - {""}) == 2:
        return True
    in_turn = bool(earlier.writer and later.writer) and old.written < later.first_written
    scripts = {each.writer.script for each in (earlier, later) if each.writer} - {""}
    if in_turn and len(scripts) == 2 and old.step != new.step and not names.PART.search(new.path):
        return True  # ranks may have commands of their own too, but save at the same steps
    is_alike = names.series_of(os.path.basename(old.path)) == names.series_of(os.path.basename(new.path))
    is_elsewhere = training_of(old.path) != training_of(new.path)
    if (
        len(scripts) == 2
        and is_alike
        and is_elsewhere
        and not (names.PART.search(new.path) or names.MACHINE.search(new.path))
    ):
        return True  # a shell runs them side by side
    # Otherwise only a count that begins again shows it.
    counts_alike = is_behind(new, old) is not None and old.holds == new.holds
    if not in_turn or not counts_alike or is_byproduct(new) or re.search(_EPOCH_DIRECTORY, new.path):
        return False
    return is_alike and is_elsewhere and (later.first_step or 0) < (old.step or 0)


def current(summaries: Sequence[SeriesSummary]) -> SeriesSummary:
    """Return the series to resume from: in the latest training, that of the latest save that can resume it."""
    newest = max(summaries, key=lambda each: recency(each.latest))
    same = [each for each in summaries if each is newest or not are_apart(each, newest)]
    best = max(same, key=lambda each: (_resumes_best(each.latest), not is_byproduct(each.latest), recency(each.latest)))
    for other in (each for each in same if each.latest.holds == best.latest.holds):
        # Where two series are written side by side, the count decides.
        is_rival = other.latest.written >= best.first_written and _count_in_one_unit(best.latest, other.latest)
        if is_rival and is_behind(best.latest, other.latest):
            best = other
    # At one count a numbered name beats last.ckpt, which the next save overwrites.
    twins = [each for each in same if _is_twin(each.latest, best.latest) and not is_byproduct(each.latest)]
    best = max(twins, key=lambda each: age(each.latest), default=best)
    # So does the name of the latest fold, since every fold overwrites a last.ckpt that they share.
    named = (each for each in same if training_of(each.latest.path).startswith(f"{training_of(best.latest.path)}/"))
    own = max(named, key=lambda each: recency(each.latest), default=best)
    is_beside = os.path.dirname(own.latest.path) == os.path.dirname(best.latest.path)
    return own if is_beside and _is_level(own.latest, best.latest) else best


def _count_in_one_unit(one: Checkpoint, other: Checkpoint) -> bool:
    """False for epoch-3.pt and checkpoint-25.pt, whose bare number may count anything."""
    numbered = [name for each in (one, other) if names.number_in(name := os.path.basename(each.path))]
    return one.step_is_exact or len({bool(names.EPOCH.search(name)) for name in numbered}) < 2


def _is_twin(one: Checkpoint, other: Checkpoint) -> bool:
    return _is_level(one, other) and training_of(one.path) == training_of(other.path)


def _is_level(one: Checkpoint, other: Checkpoint) -> bool:
    return is_behind(one, other) is False and one.step == other.step and one.holds == other.holds


def _resumes_best(checkpoint: Checkpoint) -> int:
    return ("optimizer", "weights", "both").index(checkpoint.holds)


def is_byproduct(checkpoint: Checkpoint) -> bool:
    """Whether it is a best or an averaged model, which a job saves for use and not to go on from."""
    return names.says_best(checkpoint.path) or bool(names.AVERAGE.match(os.path.basename(checkpoint.path)))


def supersedes(new: Checkpoint, old: ProtectedCheckpoint, has_caught_up: bool, takes_checkpoint: bool) -> bool:
    """Whether a save that was made after a start over `old` is worth more. One by a job that began again is not.

    `has_caught_up`: the job had come further than `old` when it saved. `takes_checkpoint`: it has a way to resume.
    """
    training = training_of(new.path)
    if new.written <= old.saved_until or (old.has_optimizer and new.holds != "both"):
        return False
    behind = is_behind(new, old)
    if behind is None:
        return has_caught_up or old.loaded or takes_checkpoint
    new_name, old_name = os.path.basename(new.path), os.path.basename(old.path)
    is_renamed = all(map(names.number_in, (new_name, old_name))) and names.series_of(new_name) != names.series_of(
        old_name
    )
    has_moved_on = old.loaded and (training != training_of(old.path) or is_renamed) and not is_byproduct(new)
    is_next = has_moved_on or names.trial_of(new.path) != names.trial_of(old.path)
    return not behind or is_next or (has_caught_up and old.position is not None)
