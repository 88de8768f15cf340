"""Keeps the logs and tables of metrics that a restart would empty, by `> train.log` or `open("metrics.csv", "w")`."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from stallwatch.checkpoints import kept
from stallwatch.model.run import Run

_SLOT = "log-"
_SUFFIXES = (".log", ".txt", ".out", ".csv", ".tsv", ".jsonl")
# A trainer that is resumed at its last step writes these again, with a loss of 0.
_RESULTS = re.compile(r"(?:.*(?:results?|metrics|scores|history).*|trainer_state)\.json")
_MAX_COPIES, _MAX_BYTES, _MAX_ENTRIES = 32, 8 << 20, 2000
_FEWEST_LINES = 3  # a pointer or a status has fewer
_CHUNK = 1 << 16


def protect(run: Run, stores: Sequence[str], cwd: str) -> None:
    """Copy the logs that the last attempt wrote beside its checkpoints or in its directory."""
    room = _MAX_COPIES - len(_sift(stores))
    for path in islice(_written_in_last_attempt(run, cwd), max(room, 0)):
        with contextlib.suppress(OSError):
            slot = kept.slot_for(_SLOT, f"{path} {run.attempt_count}")
            kept.keep([path], None, run.saves.key, slot, cwd, lambda _: False)


def end(stores: Sequence[str], say: Callable[[str], None]) -> None:
    for copy in sorted(_sift(stores), key=lambda each: each.modified):
        say(f"{copy.original} was rewritten or removed after a restart. What it held before is kept as {copy.path}.")


def _sift(stores: Sequence[str]) -> list[kept.KeptCheckpoint]:
    """Release the copies of logs that have only grown, and return the rest."""
    copies = kept.find_all(stores, _SLOT)
    grown = [copy for copy in copies if _begins_with(copy.original, copy.path)]
    for copy in grown:
        copy.release()
    return [copy for copy in copies if copy not in grown]


def _begins_with(path: str, beginning: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as new, open(beginning, "rb") as old:
        return all(new.read(len(chunk)) == chunk for chunk in iter(lambda: old.read(_CHUNK), b""))
    return False


def _written_in_last_attempt(run: Run, cwd: str) -> Iterator[str]:
    homes = [*run.checkpoint_dirs, *(os.path.dirname(each) for each in run.checkpoint_dirs if each != cwd), cwd]
    directories = (os.path.realpath(os.path.join(home, inner)) for home in homes for inner in ("", "logs", "log"))
    for directory in dict.fromkeys(directories) if run.attempts else ():
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            yield from (each.path for each in islice(entries, _MAX_ENTRIES) if _is_log(each, run.attempts[-1].started))


def _is_log(entry: os.DirEntry[str], since: float) -> bool:
    is_result = bool(_RESULTS.fullmatch(entry.name))
    if not (is_result or entry.name.endswith(_SUFFIXES)):
        return False
    with contextlib.suppress(OSError):
        status = entry.stat(follow_symlinks=False)
        is_own = entry.is_file(follow_symlinks=False) and status.st_uid == os.geteuid()
        if is_own and status.st_mtime >= since and status.st_size <= _MAX_BYTES:
            with open(entry.path, "rb") as file:
                return is_result or file.read(_CHUNK).count(b"\n") >= _FEWEST_LINES
    return False
