"""The files that the hook took out of the way of an overwrite. They come back if the new save is not complete."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stallwatch.checkpoints import kept, names
from stallwatch.checkpoints.inspection import CheckpointInspection
from stallwatch.checkpoints.ownership import is_within
from stallwatch.hook.site.stallwatch_hook.stores import PREVIOUS
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice
from stallwatch.model.run import Moved

_STATE_WITHOUT_WEIGHTS = re.compile(r"(optim\w*|(recipe|train(ing|er)?)_state)\.\w+")


class PreviousFile(NamedTuple):
    """An earlier version of one file."""

    path: str
    original: str
    save: int  # how often its writer had written the file; the same for all the files of one save
    written: float
    replaced: float
    is_kept: bool  # else there was no room for it, and an empty file with its time stands in


def list_previous(stores: Iterable[str]) -> list[PreviousFile]:
    """List what the stores hold, oldest first."""
    found = []
    for store in stores:
        top = os.path.join(store, PREVIOUS)
        for directory, _, files in os.walk(top):
            for path in (os.path.join(directory, name) for name in files):
                with contextlib.suppress(OSError, ValueError):  # the job has dropped it meanwhile, or it is not ours
                    name, save, _ = os.path.relpath(path, top).rsplit(".", 2)
                    status, original = os.stat(path), os.path.join(os.path.dirname(store), name)
                    found.append(
                        PreviousFile(path, original, int(save), status.st_mtime, status.st_ctime, status.st_size > 0)
                    )
    return sorted(found, key=lambda each: each.written)


def save_before(broken: Checkpoint, previous: Sequence[PreviousFile]) -> list[PreviousFile]:
    """Return the files that turn a half overwritten checkpoint back into the save before, if they are all there."""
    needed = _of_latest_save(broken, previous)
    if not needed or not all(each.is_kept for each in needed):
        return []
    began = min(each.replaced for each in needed)
    # A file that was overwritten unseen would make a mixture of two saves, which is worse than neither.
    return [] if any(written > began for written in _untouched(broken, needed)) else needed


def is_cut_short(checkpoint: Checkpoint, previous: Sequence[PreviousFile]) -> bool:
    """Whether the latest save ended between two files, so that a complete file of the save before is still there."""
    needed = _of_latest_save(checkpoint, previous)
    if not needed:
        return False
    old, began = min(each.written for each in needed), min(each.replaced for each in needed)
    return any(old <= written < began for written in _untouched(checkpoint, needed))


def is_mixed(checkpoint: Checkpoint, previous: Sequence[PreviousFile]) -> bool:
    """Whether its weights are of one save and its optimizer is of another."""
    reached = [each.original for each in _of_latest_save(checkpoint, previous)]
    return is_cut_short(checkpoint, previous) and names.is_one_half(reached, _state_files(checkpoint))


def _of_latest_save(checkpoint: Checkpoint, previous: Sequence[PreviousFile]) -> list[PreviousFile]:
    tops = [os.path.realpath(path) for path in checkpoint.paths]
    own = {each.original: each for each in previous if any(is_within(each.original, top) for top in tops)}
    latest = max(own.values(), key=lambda each: each.replaced, default=None)
    return [each for each in own.values() if latest and each.save == latest.save]  # other ranks may not have begun


def _untouched(checkpoint: Checkpoint, needed: Sequence[PreviousFile]) -> list[float]:
    """Return the times of the checkpoint's files that the latest save has not reached."""
    reached = {each.original for each in needed}
    files = _state_files(checkpoint).items()
    return [written for path, written in files if path not in reached and not names.BEST.search(os.path.basename(path))]


def put_back(files: Sequence[PreviousFile], broken: Checkpoint) -> list[Moved]:
    reason = "its save was cut short" if broken.resumable else broken.reason
    moved = kept.displace([each.original for each in files], os.path.realpath(broken.path), reason)
    for each in files:
        os.rename(each.path, each.original)
    return moved


def displace_newer_weights(files: Sequence[PreviousFile], broken: Checkpoint, choice: CheckpointChoice) -> list[Moved]:
    """Move aside the weights of an undone save that keeps them apart from its optimizer, as torchtune does.

    The job would load the newest weights with the optimizer of the save before.
    """
    if not all(_STATE_WITHOUT_WEIGHTS.fullmatch(os.path.basename(each.original)) for each in files):
        return []
    old, began = max(each.written for each in files), min(each.replaced for each in files)
    saves = [*choice.broken, *(each for latest in choice.by_training.values() for each in latest)]
    weights = [
        each
        for each in saves
        if (each.format == "export" or each.holds == "weights")
        and each.step is not None
        and old < each.written <= began
    ]
    if len(weights) != 1 or names.BEST.search(os.path.basename(weights[0].path)):
        return []
    return kept.displace(weights[0].paths, weights[0].path, f"the save of its optimizer, {broken.path}, was cut short")


def release_outdated(stores: Iterable[str], previous: list[PreviousFile], complete: Checkpoint) -> None:
    """Remove the earlier versions that a complete checkpoint has made idle. They were listed before it was checked."""
    began = min(_state_files(complete).values(), default=0.0)
    if list_previous(stores) != previous:  # the list is from the middle of a save, and has only its first files
        return
    own = _of_latest_save(complete, previous)
    is_over = bool(own) and min(each.replaced for each in own) <= began
    last = max((each.replaced for each in previous), default=0.0)
    # All or none, and the latest first: a later file's earlier version must never lie there alone.
    for each in sorted(previous, key=lambda each: each.replaced, reverse=True):
        if last <= began or (is_over and (each in own or each.replaced <= began)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(each.path)


def release_all(stores: Iterable[str]) -> None:
    for store in stores:
        shutil.rmtree(os.path.join(store, PREVIOUS), ignore_errors=True)
        kept.remove_if_empty(store)


def _state_files(checkpoint: Checkpoint) -> dict[str, float]:
    members = () if os.path.isdir(checkpoint.path) else [os.path.basename(path) for path in checkpoint.paths]
    inspection = CheckpointInspection(checkpoint.path, members)
    return {
        os.path.realpath(os.path.join(inspection.root, name)): status.st_mtime
        for name, status in inspection.files.items()
        if names.is_state_file(name)
    }
