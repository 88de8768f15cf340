"""Notices checkpoint and metric files that grow."""

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

Kind = Literal["named", "checkpoint", "metrics", "neighbour"]  # the last is a save that is not the job's

_MAX_FILES = 5000
_NEWEST_DIRECTORIES = 4
_MAX_DEPTH = 5
_CHECKPOINT_FILE = re.compile(
    r"\.(pt|pth|bin|ckpt|safetensors|distcp|pkl|npz|h5|keras|msgpack)(\.\w+)?$|^\.tmp|^(ckpt|checkpoint)"
)
_CHECKPOINT_DIRECTORY = re.compile(r"(checkpoint|ckpt|global_step|iter|step|epoch)[-_=]?\d|^\d+(\.orbax.*)?$")
_METRIC_FILE = re.compile(
    r"^events\.out\.tfevents|^(metrics|results|history|progress|trainer_log)\w*\.(csv|tsv|jsonl?)$"
)
_LOG_FILE = re.compile(r"\.(log|out|err|txt|lock)$")
_LOGGERS_DIRECTORY = re.compile(r"wandb|mlruns|\.git|\.neptune|\.aim|__pycache__|\.stallwatch.*")


class FileWatcher:
    """Notices files that change between scans. `scan` can block, so call it where it can be abandoned."""

    def __init__(self, patterns: Sequence[str], directories: Sequence[str]) -> None:
        self.directories = directories  # the caller adds to these as it learns of more
        self._patterns = patterns
        self._seen: dict[str, tuple[int, int]] = {}
        self._newest: dict[str, int] = {}  # for each place that was scanned before, the latest change in it

    def scan(self, is_neighbours: Callable[[str], bool] = lambda _: False) -> set[Kind]:
        """Return the kinds of file that have changed since the last scan."""
        changed: set[Kind] = set()
        seen = {}
        places = {f"pattern {pattern}": _matching(pattern) for pattern in self._patterns}
        places |= {directory: _walk(directory, 0, False) for directory in list(self.directories)}
        for place, files in places.items():
            # File times are compared with each other only: a file server's clock need not be ours.
            newest = self._newest.get(place)
            latest = newest or 0
            for path, kind, status in itertools.islice(files, _MAX_FILES):
                seen[path] = mark = (status.st_size, status.st_mtime_ns)
                latest = max(latest, status.st_mtime_ns)
                if newest is not None and mark != self._seen.get(path) and (path in self._seen or mark[1] >= newest):
                    changed.add("neighbour" if kind == "checkpoint" and is_neighbours(path) else kind)
            self._newest[place] = latest
        self._seen = seen
        return changed


def _matching(pattern: str) -> Iterator[tuple[str, Kind, os.stat_result]]:
    expanded = os.path.expanduser(pattern)
    for path in [expanded] if os.path.exists(expanded) else glob.iglob(expanded, recursive=True):
        with contextlib.suppress(OSError):
            yield path, "named", os.stat(path)


def _walk(directory: str, depth: int, in_checkpoint: bool) -> Iterator[tuple[str, Kind, os.stat_result]]:
    children = []
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in itertools.islice(entries, 4 * _MAX_FILES):
            with contextlib.suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    if depth < _MAX_DEPTH and not _LOGGERS_DIRECTORY.fullmatch(entry.name):
                        children.append((entry.stat().st_mtime_ns, entry.name))
                elif kind := _kind_of(entry.name, in_checkpoint):
                    yield entry.path, kind, entry.stat()
    for _, name in sorted(children, reverse=True)[:_NEWEST_DIRECTORIES]:
        yield from _walk(f"{directory}/{name}", depth + 1, in_checkpoint or bool(_CHECKPOINT_DIRECTORY.search(name)))


def _kind_of(name: str, in_checkpoint: bool) -> Kind | None:
    if _METRIC_FILE.search(name):
        return "metrics"
    if _LOG_FILE.search(name):
        return None
    return "checkpoint" if in_checkpoint or _CHECKPOINT_FILE.search(name) else None
