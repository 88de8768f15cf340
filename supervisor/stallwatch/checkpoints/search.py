"""Finds what may be a checkpoint under a directory, from names, and groups the saves of one routine in a series."""

import glob
import itertools
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stallwatch.checkpoints import layouts, names
from stallwatch.checkpoints.formats import torch_file
from stallwatch.checkpoints.layouts import Layout, accelerate, megatron, trainer, weights
from stallwatch.model.policy import Checkpoints

_MAX_DEPTH = 4
_MAX_DIRECTORIES = 5_000
_MAX_ENTRIES = 200_000
_RARE_NAME = r"(?i)checkpoint|ckpt|chkpt|snapshot|epoch|^\d+\.state$"
_VAGUE_TAR = r"(?i)(\w*\d|(\w+[-_])?(model|weights|last|latest|best)[-\w]*)\.tar"
_SECOND_NETWORK = r"(?i)(?<![a-z])(net[-_]?)?(d|disc|discriminator|critic)(?![a-z])"
_NEVER_ENTERED = frozenset({"__pycache__", "site-packages", "node_modules", "wandb"})


@dataclass
class SaveCandidate:
    """A directory, or a set of files, whose names suggest a checkpoint."""

    path: str
    layout: Layout
    members: tuple[str, ...] = ()  # the names of its files, if it is not a directory
    entries: frozenset[str] = frozenset()  # the names in it, if it is

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path)

    @property
    def paths(self) -> list[str]:
        return [os.path.join(self.directory, member) for member in self.members] or [self.path]


def find_series(directories: Iterable[str], settings: Checkpoints) -> list[list[SaveCandidate]]:
    """Find the candidates, grouped in series and ordered by number. One with no number is a series of one."""
    found: dict[str, SaveCandidate] = {}
    for directory in map(os.path.abspath, directories):
        for candidate in _matches(directory, settings.glob) if settings.glob else _walk(directory, settings.marker):
            real = os.path.realpath(candidate.path)
            if real not in found or os.path.islink(found[real].path):
                found[real] = candidate
    grouped: dict[tuple[str, str], list[tuple[int, SaveCandidate]]] = {}
    for candidate in found.values():
        number = names.number_in(candidate.name)
        name = names.set_of(candidate.name) if candidate.members else candidate.name
        varies = number or names.DATE.search(name)
        key = (candidate.directory, names.series_of(name) + names.trial_of(name) if varies else f"/{candidate.name}")
        grouped.setdefault(key, []).append((number.value if number else 0, candidate))
    return [
        _share_layout([candidate for _, candidate in sorted(group, key=lambda item: (item[0], item[1].name))])
        for group in grouped.values()
    ]


def walk_directories(top: str) -> Iterator[str]:
    """List the directories in which a search from `top` could find checkpoints."""
    pending = deque([(top, 0)])
    for _ in range(_MAX_DIRECTORIES):
        if not pending:
            return
        directory, depth = pending.popleft()
        yield directory
        if depth < _MAX_DEPTH:
            pending.extend(
                (os.path.join(directory, name), depth + 1) for name in _list(directory)[1] if _is_entered(name)
            )


def _is_entered(name: str) -> bool:
    return not name.startswith(".") and name not in _NEVER_ENTERED


def _share_layout(series: list[SaveCandidate]) -> list[SaveCandidate]:
    """Give a save that stopped too early to be recognised the layout of its siblings."""
    vague = (layouts.UNKNOWN, layouts.EXPORT, layouts.DIRECTORY)
    models = [candidate for candidate in series if candidate.layout not in vague and not candidate.members]
    models = models or [candidate for candidate in series if candidate.layout is layouts.DIRECTORY]
    known = {names.series_of(entry) for model in models for entry in model.entries}
    for candidate in series:
        if candidate.layout not in vague or candidate.members:
            continue
        begun = {names.series_of(entry) for entry in candidate.entries if not names.TEMPORARY.search(entry)}
        if any(model is not candidate for model in models) and begun <= known:
            candidate.layout = models[-1].layout
        elif trainer.DIRECTORY.fullmatch(candidate.name) and begun <= {"config.json", "generation_config.json"}:
            candidate.layout = layouts.TRAINER
        elif len(series) == 1 and accelerate.is_begun(candidate.path, begun):
            candidate.layout = layouts.ACCELERATE
    return series


def _list(directory: str) -> tuple[list[str], list[str]]:
    """List the names of the files and of the directories in a directory."""
    files: list[str] = []
    directories: list[str] = []
    try:
        with os.scandir(directory) as entries:
            for entry in itertools.islice(entries, _MAX_ENTRIES):
                is_directory = os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()
                (directories if is_directory else files).append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError:
        files.append("?")  # so that it is not taken for an empty directory
    return sorted(files), sorted(name for name in directories if name != names.ASIDE)


def _matches(directory: str, pattern: str) -> Iterator[SaveCandidate]:
    files: dict[str, list[str]] = {}
    for match in itertools.islice(glob.iglob(pattern, root_dir=directory, recursive=True), _MAX_ENTRIES):
        path = os.path.normpath(os.path.join(directory, match))
        if os.path.isdir(path):
            inside, directories = _list(path)
            layout = _layout_of(path, inside, directories, is_checkpoint=True) or layouts.UNKNOWN
            yield SaveCandidate(path, layout, entries=frozenset(inside + directories))
        elif os.path.exists(path):
            files.setdefault(os.path.dirname(path), []).append(os.path.basename(path))
    for parent, matched in files.items():
        yield from _sets(parent, matched)


def _walk(top: str, marker: str | None) -> Iterator[SaveCandidate]:
    """Search under `top` for candidates, to a bounded depth, without entering the checkpoints themselves."""
    if not os.path.isdir(top):
        directory, name = os.path.split(os.path.realpath(top) if os.path.islink(top) else top)
        beside = sorted({*_state_files(directory, _list(directory)[0]), *[name] * os.path.lexists(top)})
        yield from (candidate for candidate in _sets(directory, beside) if name in candidate.members)
        return
    pending = deque([(top, 0)])
    seen: set[str] = set()
    while pending and len(seen) < _MAX_DIRECTORIES:
        directory, depth = pending.popleft()
        if (real := os.path.realpath(directory)) in seen or _is_pointer(directory, top):
            continue
        seen.add(real)
        files, directories = _list(directory)
        marked = marker is not None and os.path.lexists(os.path.join(directory, marker))
        layout = _layout_of(directory, files, directories, is_checkpoint=marked and (depth > 0 or not directories))
        if layout:
            yield SaveCandidate(directory, layout, entries=frozenset(files + directories))
        if layout is layouts.EXPORT:  # Trainer's output directory is one, and holds the checkpoints too
            files = [name for name in files if not names.WEIGHTS.fullmatch(name)]
        elif layout and (marked or layout is not layouts.UNKNOWN):
            continue
        yield from _sets(directory, _state_files(directory, files))
        if depth < _MAX_DEPTH:
            # Numbered ones first, so that a data set of many directories cannot use up the limit before them.
            for name in filter(_is_entered, directories):
                add = pending.appendleft if names.NUMBERED_SAVE.search(name) else pending.append
                add((os.path.join(directory, name), depth + 1))


def _layout_of(directory: str, files: list[str], directories: list[str], is_checkpoint: bool) -> Layout | None:
    """Return a directory's layout, or None if it is no checkpoint, though it may hold some."""
    name = os.path.basename(directory)
    entries = files + directories
    if not any(map(trainer.DIRECTORY.fullmatch, directories)) and (layout := layouts.recognise(name, entries)):
        return layout
    state_files = [file for file in files if file.endswith(names.STATE_SUFFIXES)]
    numbered = is_checkpoint or (
        names.NUMBERED_SAVE.search(name) and not _holds_saves(directory, state_files, directories)
    )
    if weights.is_export(entries) and (numbered or any(map(names.WEIGHTS.fullmatch, files))):
        return layouts.EXPORT
    if not numbered:
        return None
    if state_files or any(_holds_state(os.path.join(directory, inner)) for inner in directories[:16]):
        return layouts.DIRECTORY
    return layouts.UNKNOWN


def _holds_saves(directory: str, files: list[str], directories: list[str]) -> bool:
    """Whether a numbered directory is an entire run, named for a job, a date or its length."""
    name = os.path.basename(directory)
    if name.endswith(".ckpt"):
        return False
    if any(map(names.RUN_DIRECTORY.fullmatch, directories)) or any(file.endswith(".ckpt") for file in files):
        return True
    if name.isdecimal() and _are_saved_at_intervals(files):
        return True
    own = names.number_in(name)
    saves = filter(names.NUMBERED_SAVE.search, files + directories)
    numbers = {number.value for save in saves if (number := names.number_in(save))}
    return bool(numbers - {own.value} if own and files else numbers)


def _are_saved_at_intervals(files: list[str]) -> bool:
    """Whether files count as model_50.pt and model_100.pt do. The ranks' parts of one save count in ones."""
    series: dict[str, set[int]] = {}
    for name in files:
        if number := names.number_in(name):
            series.setdefault(names.series_of(name), set()).add(number.value)
    return any(len(numbers) > 1 and math.gcd(*numbers) % 5 == 0 for numbers in series.values())


def _holds_state(directory: str) -> bool:
    return any(name.endswith((*names.STATE_SUFFIXES, ".distcp")) for name in _list(directory)[0])


def _is_pointer(path: str, top: str) -> bool:
    """Whether the path is a link, such as `latest`, to a checkpoint beside it."""
    if path == top or not os.path.islink(path):
        return False
    return os.path.dirname(os.path.realpath(path)) == os.path.realpath(os.path.dirname(path))


def _state_files(directory: str, files: list[str]) -> list[str]:
    found = [name for name in files if _is_state_file(directory, name)]
    # 000010.tar is a NeRF's checkpoint, or a data set's shard. A few of them speak for all.
    tars = [name for name in files if re.fullmatch(_VAGUE_TAR, name) and not re.search(_RARE_NAME, name)]
    tars = [name for name in tars if not name.endswith(names.STATE_SUFFIXES)]
    is_torch = any(torch_file.begins_as_one(os.path.join(directory, name)) for name in tars[:3])
    return found + [name for name in tars if is_torch and not _is_pointer(os.path.join(directory, name), directory)]


def _is_state_file(directory: str, name: str) -> bool:
    is_rare = name.endswith(names.RARE_SUFFIXES) and re.search(_RARE_NAME, name)
    is_usual = names.conventional(name).endswith(names.STATE_SUFFIXES)
    if not (is_usual or is_rare) or name.startswith(".") or name == megatron.BRIDGE_POINTER:
        return False
    if name.endswith((".bin", ".pkl", ".pickle")) and not names.CHECKPOINT_WORD.search(name):
        return False
    path = os.path.join(directory, name)
    return not os.path.islink(path) or (os.path.exists(path) and not _is_pointer(path, directory))


def _leads_set(name: str) -> tuple[bool, bool, bool, str]:
    """Sort key: the first file of a set is the one that the job is given."""
    return bool(re.search(_SECOND_NETWORK, name)), "model" not in name, "optim" in name, name


def _sets(directory: str, files: list[str]) -> Iterator[SaveCandidate]:
    """Group the files that were saved together, one candidate for each set."""
    sets: dict[str, list[str]] = {}
    for name in sorted(files, key=_leads_set):
        sets.setdefault(names.set_of(name), []).append(name)
    for members in sets.values():
        yield SaveCandidate(os.path.join(directory, members[0]), layouts.FILES, members=tuple(members))
