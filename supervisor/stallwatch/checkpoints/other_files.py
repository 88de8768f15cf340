"""Keeps what a job has saved beside its checkpoint from a restart that begins again: ema.pt, or an unknown format.

Nothing here reads these files, so one is never put back over what the job wrote later. The user is told where it lies.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from stallwatch.checkpoints import best_models, kept, names
from stallwatch.checkpoints.ownership import is_within
from stallwatch.checkpoints.writes import as_glob, files_of
from stallwatch.model.run import Run
from stallwatch.model.saves import WrittenPath

_MAX_FILES = 16


def latest_unread(run: Run) -> tuple[str, float]:
    """Return the job's latest save in a format that is not read, or "" if it has none, and its time."""
    for written in reversed(run.saves.written):
        name = os.path.basename(written.pattern)
        is_unread = (names.CHECKPOINT_WORD.search(name) or "optim" in name) and not names.is_state_file(name)
        if is_unread and not written.is_directory and (times := files_of(written, run)):
            return max(times.items(), key=lambda each: each[1])
    return "", 0.0


def torn_final_save(run: Run) -> str:
    """Return a final model that an earlier attempt left torn, if the last has saved none in any folder, or ""."""
    finals = (each for each in run.saves.written if names.FINISHED.search(os.path.basename(each.pattern)))
    times = {path: time for each in finals for path, time in files_of(each, run).items() if names.is_state_file(path)}
    if any(time >= run.attempts[-1].started for time in times.values()):
        return ""
    return next((path for path in times if not best_models.is_sound(path)), "")


def _latest_files(run: Run, apart_from: Sequence[str]) -> Iterator[tuple[WrittenPath, str]]:
    """Yield the newest file of each of the run's patterns, but for those that cover a file in `apart_from`."""
    tops = [os.path.realpath(path) for path in apart_from]
    for written in reversed(run.saves.written):
        times = {} if written.is_directory or best_models.is_best(written) else files_of(written, run)
        if times and not any(is_within(path, top) for path in times for top in tops):
            yield written, max(times, key=times.__getitem__)


def protect(
    run: Run,
    stores: Sequence[str],
    apart_from: Sequence[str],
    cwd: str,
    is_hooked: Callable[[str], bool],
    may_copy: bool,
) -> bool:
    """Keep what can be kept. A large file that a link would not protect is copied only with `may_copy`.

    Returns whether a kept file shares its data with the job's.
    """
    release_overtaken(run, stores)
    copies = list(_copies(run, stores))
    for written, path in _latest_files(run, apart_from):
        if len(copies) < _MAX_FILES and written.pattern not in (each.pattern for each, _ in copies):
            slot = kept.slot_for("file-", path)
            largest = math.inf if may_copy and not written.hooked else kept.SMALL_FILE
            with contextlib.suppress(OSError):
                copies.append((written, kept.keep([path], None, run.saves.key, slot, cwd, is_hooked, largest)))
    return any(copy.manifest.shares_files for _, copy in copies)


def release_overtaken(run: Run, stores: Sequence[str]) -> None:
    """Let go of each file that the job has saved anew, at least as far into its training."""
    for written, copy in _copies(run, stores):
        newest = max(files_of(written, run).values(), default=0.0)
        if newest > copy.modified and _has_caught_up(run, copy.modified, newest):
            copy.release()


def end(run: Run, stores: Sequence[str], succeeded: bool, say: Callable[[str], None]) -> None:
    release_overtaken(run, stores)
    for copy in kept.find_all(stores, "file-"):
        if succeeded or copy.is_in_place or not copy.is_recoverable:
            copy.release()
        else:
            say(f"The restarted job overwrote or removed {copy.original}, and did not get as far. {copy.whereabouts}")


def _copies(run: Run, stores: Sequence[str]) -> Iterator[tuple[WrittenPath, kept.KeptCheckpoint]]:
    patterns = [(each, as_glob(each, run)) for each in run.saves.written if not each.is_directory]
    for copy in kept.find_all(stores, "file-"):
        if found := next((each for each, pattern in patterns if fnmatchcase(copy.original, pattern)), None):
            yield found, copy


def _has_caught_up(run: Run, old: float, new: float) -> bool:
    """Whether the job had come as far at the time `new` as at `old`, by its counter or else by its running time."""
    (old_position, old_seconds), (new_position, new_seconds) = _progress_at(run, old), _progress_at(run, new)
    if old_position is None or new_position is None:
        return run.saves.resumes or new_seconds >= old_seconds
    return new_position >= old_position


def _progress_at(run: Run, time: float) -> tuple[int | None, float]:
    attempt = next((each for each in reversed(run.attempts) if each.started <= time), None)
    if attempt is None:
        return None, 0.0
    return attempt.position_by(time), time - attempt.started
