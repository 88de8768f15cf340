"""Judges a save as complete, incomplete or unknown, by its own files and by the saves around it.

"Incomplete" lets a save be moved, so it needs positive evidence. One that merely differs is unknown.
Some missing files show only by this comparison: a DeepSpeed pipeline's layer file, Accelerate's scheduler and its last
rank's random state, Megatron's common.pt, torchtitan's metadata.pkl, and any file of a plain directory.
"""

import contextlib
import os
import re
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from stallwatch.checkpoints import layouts, names

if TYPE_CHECKING:
    from stallwatch.checkpoints.series import Save

_NEIGHBOURS = 4  # on each side
_SIDECAR_SECONDS = 2.0  # after its save; an evaluation's results come later
_WRITTEN_BY_FRAMEWORKS = re.compile(
    r"rng_state_\d+\.pth|scaler\.pt|scheduler\.pt|training_args\.bin|common\.pt|meta\.pt|model\.safetensors"
    r"|(pytorch_model_fsdp|optimizer)[^/]*(\.bin|/.*)|.*(_states\.pt|\.distcp|\.metadata)|mp_rank_.*"
    r"|optimizer\.pt|config\.json|_CHECKPOINT_METADATA|.*_world_size_\d+_rank_\d+\.pt"
)
_STATE_WORDS = re.compile(
    r"(pytorch|model|weights|opt|optim|optimizer|lr|sched|scheduler|scaler|rng|random|train|trainer|training|states?"
    r"|adamw?|dict|meta|metadata|ckpt|checkpoint|step|iter|epoch)"
)


class Completeness(NamedTuple):
    """Whether a save is complete, and what stands against it."""

    complete: bool | None
    problems: list[str]
    loadable: bool  # worth handing to the job


def assess(save: "Save", saves: Sequence["Save"]) -> Completeness:
    """Judge one of `saves`, which are a series, oldest first."""
    inspection, at = save.inspection, saves.index(save)
    earlier, later = saves[max(0, at - _NEIGHBOURS) : at][::-1], saves[at + 1 : at + 1 + _NEIGHBOURS]
    is_sound = save.is_sound
    faults, doubts = list(dict.fromkeys(inspection.faults)), list(dict.fromkeys(inspection.doubts))
    if not inspection.readable:
        return Completeness(None, doubts, False)
    if is_sound:
        faults = _unlike_format(save, earlier)
    if not faults:
        needed, optional = _lacking(save, earlier, later)
        if needed and later:  # no failure cut it short, since the job saved again: it was thinned out, say
            return Completeness(None, needed, False)
        faults, doubts = needed, doubts + optional
    elif _is_usual(save, earlier, later):
        is_committed = inspection.marker is None or inspection.committed is not None
        usual = [f"{faults[0]}, as in other saves of this job, so no failure caused it"]
        return Completeness(None, usual, is_committed and _holds_state(save))
    if not faults and not later and (sidecar := _lacking_sidecar(save, earlier)):
        return Completeness(None, [sidecar], False)  # it may hold the step, or only results
    if not faults:
        return Completeness(None if doubts else True, doubts, True)
    if any(other.is_sound and other.inspection.spans_nodes for other in earlier[:1]):
        inspection.movable = False  # the other nodes would keep their parts, and start from another step
    return Completeness(False, faults, False)


def _is_usual(save: "Save", earlier: Sequence["Save"], later: Sequence["Save"]) -> bool:
    """Whether the job always leaves out what this save lacks. A failure damages one save."""
    if not save.inspection.only_lacks_files:
        return False
    if _holds_state(save):
        return bool(earlier or later) and all(_has_same_faults(save, other) for other in (*earlier, *later))
    # A directory of results at each evaluation, with a checkpoint in every few of them.
    is_results = save.candidate.layout is layouts.DIRECTORY and bool(save.inspection.files)
    return is_results and any(_has_same_faults(save, other) for other in earlier)


def _holds_state(save: "Save") -> bool:
    return any(not name.endswith(".json") for name in save.inspection.intact | save.inspection.counted)


def _has_same_faults(save: "Save", other: "Save") -> bool:
    return not other.is_sound and {*map(names.series_of, save.inspection.faults)} == {
        *map(names.series_of, other.inspection.faults)
    }


def _unlike_format(save: "Save", earlier: Sequence["Save"]) -> list[str]:
    """Return a fault for each file of no known format that an earlier save has in a known one."""
    return [
        f"{name} is damaged: it is not a torch file, as it is in {other.candidate.name}"
        for name in sorted(save.inspection.foreign)
        for other in _sound_among(earlier, save, 1)
        if name in other.inspection.intact
    ]


def _lacking(save: "Save", earlier: Sequence["Save"], later: Sequence["Save"]) -> tuple[list[str], list[str]]:
    """Describe what the sound saves around this one all have and it has not: the needed files, then the doubtful."""
    if save.candidate.layout is layouts.EXPORT or save.inspection.format == "unknown":
        return [], []
    if not any(_absent(save, other) for other in (*earlier, *later)):
        return [], []
    # With a later one among them, a lasting change, such as fewer ranks, does not look like damage.
    siblings = _sound_among(earlier, save, 2)
    siblings += _sound_among(later, save, 1 if siblings else 2)
    if not siblings:
        return [], []
    nearest = siblings[0]
    lacking = _absent(save, nearest) - (set() if save.inspection.spans_nodes else nearest.inspection.counted)
    for sibling in siblings[1:]:
        roles = set(map(names.series_of, _absent(save, sibling)))
        lacking = {name for name in lacking if names.series_of(name) in roles}
    lacking = {name for name in lacking if not nearest.inspection.was_added_later(name)}
    needed: list[str] = []
    doubtful: list[str] = []
    for name in sorted(lacking):
        problem = f"it lacks {name}, which {nearest.candidate.name} has"
        if nearest.candidate.members and names.number_in(name):
            problem = f"it lacks a file like {name}"
        if _is_needed(name, save):
            needed.append(problem)
        elif name.endswith(names.STATE_SUFFIXES) and (len(siblings) > 1 or not save.candidate.layout.has_marker):
            doubtful.append(problem)
    return needed, doubtful


def _lacking_sidecar(save: "Save", earlier: Sequence["Save"]) -> str:
    """Describe a file such as 3.yaml that is not beside 3.pt, though one came with each of the two saves before."""
    if not save.candidate.members or len(earlier) < 2:
        return ""
    for suffix in (".yaml", ".yml", ".json"):
        own, *others = (os.path.splitext(each.candidate.path)[0] + suffix for each in (save, *earlier[:2]))
        with contextlib.suppress(OSError):
            delays = (os.path.getmtime(path) - each.written for path, each in zip(others, earlier, strict=False))
            if all(0 <= delay <= _SIDECAR_SECONDS for delay in delays) and not os.path.lexists(own):
                return f"it has no {os.path.basename(own)} beside it, unlike the two saves before"
    return ""


def _sound_among(others: Sequence["Save"], save: "Save", wanted: int) -> list["Save"]:
    sound = (other for other in others if other.candidate.layout is save.candidate.layout and other.is_sound)
    return list(islice(sound, wanted))


def _is_needed(name: str, save: "Save") -> bool:
    """Whether the file is a known part of training state. Jobs also add best weights and results to some saves."""
    if save.inspection.format == "custom":
        return bool(save.inspection.doubts)  # a marker or a command has the last word
    if save.candidate.layout.has_marker:
        return bool(_WRITTEN_BY_FRAMEWORKS.fullmatch(name))
    own = save.inspection.files
    if name.endswith((".distcp", ".metadata")) or names.series_of(name) in map(names.series_of, own):
        return name.endswith((*names.STATE_SUFFIXES, ".distcp", ".metadata"))  # another rank's, stage's or layer's
    words = _words(name)
    is_state = name.endswith((*names.STATE_SUFFIXES, ".json")) and all(
        _STATE_WORDS.fullmatch(word) or word == "net" or names.NETWORK.fullmatch(word) for word in words
    )
    return is_state and words not in map(_words, own)  # model.safetensors beside model.pt is a conversion


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", names.PART.sub("", os.path.splitext(name.removesuffix(".tar"))[0]).lower())


def _absent(save: "Save", other: "Save") -> set[str]:
    """Return the other's files that have no counterpart here. model_5.pt there matches model_10.pt here."""
    theirs = {name for name in other.inspection.files if not names.TEMPORARY.search(name)}
    ours = save.inspection.files.keys()
    if save.candidate.members:
        roles = set(map(_role, ours))
        return {name for name in theirs if _role(name) not in roles}
    if save.number is None or other.number is None:
        return theirs - ours
    renumbered = {_renumber(name, save.number.value) for name in ours}
    return {name for name in theirs - ours if _renumber(name, other.number.value) not in renumbered}


def _role(name: str) -> str:
    return f"{names.series_of(name)}{names.PART.findall(name)}"


def _renumber(name: str, own: int) -> str:
    """Take a save's own number out of a name, unless it stands there as a rank's."""
    return re.sub(rf"(?<!\d)(?<!rank)(?<!rank_)0*{own}(?!\d)", "#", name)
