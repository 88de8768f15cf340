"""Keeps the saves before the chosen one, and its pointer, from a restart that may begin again and overwrite them.

They are only linked, and are let go with the chosen one, or as soon as the job is seen to resume.
"""

import contextlib
import math
import os
from collections.abc import Callable, Sequence

from stallwatch.checkpoints import kept, pointers
from stallwatch.checkpoints.ownership import is_within
from stallwatch.checkpoints.search import find_series
from stallwatch.checkpoints.writes import Writes
from stallwatch.model.checkpoints import Checkpoint
from stallwatch.model.policy import Checkpoints
from stallwatch.model.run import Moved, Run
from stallwatch.system import mounts
from stallwatch.system.text import abridge

_SLOT = "older-"
_MAX_SAVES = 16


def protect(
    run: Run, stores: Sequence[str], chosen: Checkpoint, settings: Checkpoints, writes: Writes, cwd: str
) -> bool:
    """Keep the latest that nothing else keeps, while the disk has room for all of them again. True if one is linked."""
    release(stores)
    others = (copy for slot in ("best-", "finished-") for copy in kept.find_all(stores, slot))
    taken = [*chosen.paths, *(copy.original for copy in others)]
    saves = []
    for paths in (save.paths for series in find_series(run.checkpoint_dirs, settings) for save in series):
        is_taken = any(is_within(os.path.realpath(each), os.path.realpath(path)) for each in taken for path in paths)
        with contextlib.suppress(OSError):
            written = max(map(os.path.getmtime, paths))
            if not is_taken and math.floor(run.started) <= written <= chosen.modified and writes.of_checkpoint(paths):
                saves.append((written, paths))
    with contextlib.suppress(OSError):  # a job that begins again points it at its first save
        written_counters = filter(None, (mounts.to_ours(each, run.saves.mounts) for each in run.saves.counters))
        beside = {*pointers.naming(chosen.path), *pointers.counters(chosen.path, written_counters)}
        saves += [(math.inf, [path]) for path in beside]
    has_links, size = False, 0
    for _, paths in sorted(saves, reverse=True)[:_MAX_SAVES]:
        with contextlib.suppress(OSError):
            slot = kept.slot_for(_SLOT, paths[0])
            copy = kept.keep(paths, None, run.saves.key, slot, cwd, lambda _: True, kept.SMALL_FILE, room_for=size)
            size += copy.size
            has_links |= copy.manifest.shares_files
    return has_links


def copies(stores: Sequence[str]) -> list[kept.KeptCheckpoint]:
    return kept.find_all(stores, _SLOT)


def put_back(stores: Sequence[str], say: Callable[[str], None]) -> list[Moved]:
    destroyed = [copy for copy in copies(stores) if not copy.is_in_place and copy.is_recoverable]
    moved = [each for copy in destroyed for each in copy.put_back()]
    if destroyed:
        paths = abridge(sorted(copy.original for copy in destroyed))
        say(f"Put {paths} back: the restarted job overwrote or removed its earlier saves.")
    release(stores)
    return moved


def release(stores: Sequence[str]) -> None:
    for copy in copies(stores):
        copy.release()
