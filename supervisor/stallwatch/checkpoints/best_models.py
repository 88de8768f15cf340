"""Keeps a job's best model from its restarts. Many scripts forget the best score, and save the next model over it.

A copy is let go once the scores in the files show that its successor is no worse. Otherwise the user is told of it.
"""

import contextlib
import filecmp
import os
import re
from collections.abc import Callable, Iterator, Sequence

from stallwatch.checkpoints import kept, names
from stallwatch.checkpoints.inspection import CheckpointInspection
from stallwatch.checkpoints.ownership import is_within
from stallwatch.checkpoints.writes import files_of
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice
from stallwatch.model.run import Run
from stallwatch.model.saves import WrittenPath

_SLOT = "best-"
_STAND_IN = f"{_SLOT}stand-in-"
_MAX_COPIES = 16
_MAX_COMPARED_BYTES = 1 << 30  # the end of a run does not wait for more
_RISES = r"(?i)(?<![a-z])(acc|prec|auc|auroc|f1|map|m?iou|dice|psnr|ssim|bleu|rouge|reward|fitness|top_?[15])"
_FALLS = r"(?i)loss|(?<![a-z])(err(or)?|wer|cer|ppl|perplexity|fid|r?mse|mae|nll)(?![a-z])"
_TEMPORARY = r"(?i)^\.?te?mp[-_.]|(?<![a-z])te?mp(\.[a-z]+)?$"
_START_TIME = r"(?<![\d.])20\d\d[-_]?\d\d[-_]?\d\d[-_T/ ]?[\d:_-]{4,8}"
_SHARD = r"-of-\d|\.distcp$"


def is_best(written: WrittenPath) -> bool:
    """Whether the job saves under this pattern when its score improves."""
    name = os.path.basename(written.pattern)
    by_occasion = written.occasion == "best" and not names.LATEST.search(name)
    return not written.is_directory and (by_occasion or names.says_best(written.pattern))


def protect(
    run: Run,
    stores: Sequence[str],
    checkpoint: Checkpoint | None,
    apart_from: Sequence[str],
    cwd: str,
    is_hooked: Callable[[str], bool],
) -> bool:
    """Keep each best model that is not kept yet. Returns whether a kept file shares its data with the job's."""
    copies = _sift(run, stores, checkpoint)
    for paths in _latest(run):
        is_kept = any(copy.original in paths and copy.is_in_place for copy in copies)
        is_elsewhere = any(is_within(paths[0], os.path.realpath(top)) for top in apart_from)
        if is_kept or is_elsewhere or len(copies) >= _MAX_COPIES or not is_sound(paths[0]):
            continue
        # Lightning restores its best score itself.
        if "pytorch-lightning_version" in _entries(paths[0]) and checkpoint and checkpoint.format == "lightning":
            continue
        with contextlib.suppress(OSError):
            slot = kept.slot_for(_SLOT, f"{paths[0]} {os.path.getmtime(paths[0])} {run.attempt_count}")
            copies.append(copy := kept.keep(paths, None, run.saves.key, slot, cwd, is_hooked))
            is_up_to_date = checkpoint is not None and checkpoint.modified >= copy.modified
            run.saves.best_scores[slot] = _recorded_best(checkpoint) if is_up_to_date else {}
    return any(copy.manifest.shares_files for copy in copies)


def protect_stand_in(run: Run, choice: CheckpointChoice, cwd: str, is_hooked: Callable[[str], bool]) -> bool:
    """Keep the checkpoint in place of a torn best model. It may hold those weights, whose score the job remembers."""
    checkpoint = choice.checkpoint
    lost = (each.source for each in choice.moved if names.says_best(each.source) and not os.path.exists(each.source))
    if checkpoint and any(lost):
        with contextlib.suppress(OSError):
            slot = kept.slot_for(_STAND_IN, f"{checkpoint.path} {run.attempt_count}")
            return kept.keep(checkpoint.paths, None, run.saves.key, slot, cwd, is_hooked).manifest.shares_files
    return False


def end(run: Run, stores: Sequence[str], look: Callable[[], Checkpoint | None], say: Callable[[str], None]) -> None:
    """Let go of the copies that are not needed, and name the others. `look` finds the run's latest checkpoint."""
    for copy in _sift(run, stores, look()) if kept.find_all(stores, _SLOT) else []:
        if copy.is_in_place:
            _release(run, copy)
            if (successor := _namesake(run, copy)) and not _are_identical(copy.original, successor):
                say(f"The best model from before the restart, {copy.original}, may be better than {successor}.")
        elif _are_identical(copy.path, copy.original):
            _release(run, copy)
        else:
            is_stand_in = os.path.basename(copy.directory).startswith(_STAND_IN)
            say(f"{replacement(copy.original, is_stand_in)} {copy.whereabouts}")


def replacement(path: str, is_stand_in: bool = False) -> str:
    """Say what has become of a kept file. Whether the job remembered its best score cannot be seen."""
    if re.search(_TEMPORARY, os.path.basename(path)):
        return f"The restarted job overwrote or removed {path}, which seems to be a save's temporary file."
    if is_stand_in:
        return f"The restarted job overwrote or removed {path}, which may hold the weights of the torn best model."
    return (
        f"The restarted job overwrote or removed {path}. "
        "Unless the job restored its best score, the one from before the restart may be better."
    )


def _sift(run: Run, stores: Sequence[str], checkpoint: Checkpoint | None) -> list[kept.KeptCheckpoint]:
    """Release the copies that are spoilt or bettered, and return the rest."""
    left = []
    for copy in kept.find_all(stores, _SLOT):
        if copy.is_in_place or (copy.is_recoverable and not _is_bettered(run, copy, checkpoint)):
            left.append(copy)
        else:
            _release(run, copy)
    return left


def _is_bettered(run: Run, copy: kept.KeptCheckpoint, checkpoint: Checkpoint | None) -> bool:
    series = names.series_of(copy.original)
    successor = next((paths[0] for paths in _latest(run) if names.series_of(paths[0]) == series), None)
    if successor is None or names.trial_of(successor) != names.trial_of(copy.original) or not is_sound(successor):
        return False
    if os.path.getmtime(successor) <= copy.modified and os.path.isfile(successor):
        return False
    if own := _scores(copy.path):
        return _is_no_worse(_scores(successor), own)
    return _is_no_worse(_recorded_best(checkpoint), run.saves.best_scores.get(os.path.basename(copy.directory), {}))


def _namesake(run: Run, copy: kept.KeptCheckpoint) -> str | None:
    """Find the best model of a restart that has saved under a new date, unless its scores show it to be no worse."""
    undated = re.sub(_START_TIME, "", copy.original)
    for path, *_ in _latest(run):
        if path != copy.original and re.sub(_START_TIME, "", path) == undated:
            is_newer = os.path.isfile(path) and os.path.getmtime(path) > copy.modified
            return path if is_newer and not _is_no_worse(_scores(path), _scores(copy.original)) else None
    return None


def _are_identical(one: str, other: str) -> bool:
    """Whether two models that are single files have the same bytes."""
    with contextlib.suppress(OSError):
        is_small = os.path.getsize(one) <= _MAX_COMPARED_BYTES and not re.search(_SHARD, one)
        return is_small and filecmp.cmp(one, other, shallow=False)
    return False


def _is_no_worse(new: dict[str, float], old: dict[str, float]) -> bool:
    return bool(old) and all(key in new and new[key] >= score for key, score in old.items())


def _scores(path: str) -> dict[str, float]:
    """Read the scores in a file, signed so that higher is better. Where some are named best, only those count."""
    scores = {
        key: value if re.search(_RISES, key) else -value
        for key, value in _entries(path).items()
        if isinstance(value, float) and bool(re.search(_RISES, key)) != bool(re.search(_FALLS, key))
    }
    return {key: value for key, value in scores.items() if names.BEST.search(key)} or scores


def _recorded_best(checkpoint: Checkpoint | None) -> dict[str, float]:
    scores = _scores(checkpoint.path) if checkpoint else {}
    return {key: value for key, value in scores.items() if names.BEST.search(key) and abs(value) < float("inf")}


def _latest(run: Run) -> Iterator[list[str]]:
    """Yield the paths of each best model: its directory, its shards, or its newest file."""
    for written in filter(is_best, reversed(run.saves.written)):
        if times := files_of(written, run):
            newest = max(times, key=times.__getitem__)
            if names.BEST_DIRECTORY.fullmatch(os.path.basename(directory := os.path.dirname(newest))):
                yield [directory]
            else:
                yield sorted(times) if re.search(_SHARD, newest) else [newest]


def _inspect(path: str) -> CheckpointInspection:
    return CheckpointInspection(path, () if os.path.isdir(path) else [os.path.basename(path)])


def _entries(path: str) -> dict[str, object]:
    is_torch_file = names.conventional(path).endswith((*names.TORCH_SUFFIXES, *names.RARE_SUFFIXES))
    return _inspect(path).entries(os.path.basename(path)) if is_torch_file and os.path.isfile(path) else {}


def is_sound(path: str) -> bool:
    inspection = _inspect(path)
    inspection.check(filter(names.is_state_file, inspection.files))
    return not inspection.faults


def _release(run: Run, copy: kept.KeptCheckpoint) -> None:
    run.saves.best_scores.pop(os.path.basename(copy.directory), None)
    copy.release()
