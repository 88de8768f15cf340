"""Makes a folder as it was, after a restarted job has emptied it and got nowhere."""

import contextlib
import math
import os
from collections.abc import Sequence
from itertools import islice

from stallwatch.checkpoints import kept, names
from stallwatch.checkpoints.ownership import is_within
from stallwatch.model.checkpoints import Checkpoint
from stallwatch.model.run import Run

_SLOT = "beside"
_MAX_FILES, _MAX_ENTRIES = 64, 2000


def protect(run: Run, stores: Sequence[str], chosen: Checkpoint, cwd: str) -> None:
    """Copy the run's small files beside the checkpoint, such as settings and samples, up to a megabyte in all."""
    release(stores)
    folder = os.path.realpath(os.path.dirname(chosen.path))
    if is_within(os.path.realpath(cwd), folder):  # no job empties that
        return
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        found = (each for each in islice(entries, _MAX_ENTRIES) if _is_output(each, run))
        sizes = sorted((each.stat().st_size, each.path) for each in found)
        paths = [path for n, (size, path) in enumerate(sizes[:_MAX_FILES], 1) if n * size <= kept.SMALL_FILE]
        if paths:
            kept.keep(paths, None, run.saves.key, _SLOT, cwd, lambda _: False)


def put_back(stores: Sequence[str]) -> list[str]:
    """Restore each kept result that is gone, and return their paths. Nothing that the job has written is moved."""
    restored = []
    copies = (each for slot in ("best-", "file-", "log-") for each in kept.find_all(stores, slot))
    for copy in sorted(copies, key=lambda each: each.modified, reverse=True):
        if not os.path.lexists(copy.original) and copy.is_recoverable:
            restored += copy.restore_missing()
            if copy.is_in_place:
                copy.release()
    if beside := kept.find(stores, _SLOT):
        restored += beside.restore_missing()
    return sorted(restored)


def release(stores: Sequence[str]) -> None:
    if copy := kept.find(stores, _SLOT):
        copy.release()


def _is_output(entry: os.DirEntry[str], run: Run) -> bool:
    is_other = not (names.is_state_file(entry.name) or names.TEMPORARY.search(entry.name))
    return is_other and entry.is_file(follow_symlinks=False) and entry.stat().st_mtime >= math.floor(run.started)
