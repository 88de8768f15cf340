"""Keeps the last saves of a job's finished folds and stages while a restart makes it train them again."""

import contextlib
from collections.abc import Callable, Sequence

from stallwatch.checkpoints import kept, trainings
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice
from stallwatch.model.run import Moved
from stallwatch.model.saves import FinishedTraining, SaveHistory

_SLOT = "finished-"
_MAX_TRAININGS = 32


def protect(history: SaveHistory, stores: Sequence[str], choice: CheckpointChoice, cwd: str) -> bool:
    """Keep what can be kept. Returns whether a kept file shares its data with the job's."""
    has_links = False
    scripts = choice.by_script.items()
    running = {
        trainings.training_of(path) for each, path in scripts if each.partition(":")[0] not in history.earlier_scripts
    }
    for name in [each for each in choice.earlier_trainings if each not in running][:_MAX_TRAININGS]:
        record, latest = history.finished.get(name), choice.by_training.get(name)
        if latest and (record is None or _is_redone(name, record, choice)):
            _release(stores, name)
            history.finished[name] = record = _describe(latest)
        if record is None:
            continue
        with contextlib.suppress(OSError):
            copy = kept.find(stores, _slot(name)) or kept.keep(
                record.paths, record.step, history.key, _slot(name), cwd, lambda _: True, kept.SMALL_FILE
            )
            has_links |= copy.manifest.shares_files
    return has_links


def copies(stores: Sequence[str]) -> list[kept.KeptCheckpoint]:
    return kept.find_all(stores, _SLOT)


def release_redone(history: SaveHistory, stores: Sequence[str], choice: CheckpointChoice) -> None:
    for name, record in history.finished.items():
        if _is_redone(name, record, choice):
            _release(stores, name)


def release_all(history: SaveHistory, stores: Sequence[str]) -> None:
    for name in history.finished:
        _release(stores, name)


def put_back(
    history: SaveHistory, stores: Sequence[str], look: Callable[[], CheckpointChoice], say: Callable[[str], None]
) -> list[Moved]:
    """Restore the saves that a repetition has destroyed, unless it got as far. `look` lists the run's saves."""
    moved = []
    for name, record in history.finished.items():
        copy = kept.find(stores, _slot(name))
        if copy is None or copy.is_in_place:
            continue
        if copy.is_recoverable and not _is_redone(name, record, look()):
            moved += copy.put_back()
            say(f"Put {copy.original} back: its training had finished, and the job did not repeat it to the end.")
        else:
            copy.release()
    return moved


def _describe(latest: Sequence[Checkpoint]) -> FinishedTraining:
    newest = max(latest, key=lambda each: (each.holds == "both", trainings.recency(each)))
    paths = [path for each in [newest, *(each for each in latest if each is not newest)] for path in each.paths]
    return FinishedTraining(paths, newest.step, newest.step_is_exact, max(each.modified for each in latest))


def _is_redone(name: str, record: FinishedTraining, choice: CheckpointChoice) -> bool:
    """Whether the job has trained it again to the same count, or has saved in it and gone on to the next."""
    again = [each for each in choice.by_training.get(name, []) if each.written > record.saved_until]
    if not again:
        return False
    broken = [each for each in choice.broken if trainings.training_of(each.path) == name]
    if choice.saved_until > max(each.modified for each in again + broken):
        return True
    is_saving = any(each.modified > record.saved_until for each in broken)
    return not is_saving and any(trainings.is_behind(each, record) is False for each in again)


def _release(stores: Sequence[str], name: str) -> None:
    if copy := kept.find(stores, _slot(name)):
        copy.release()


def _slot(name: str) -> str:
    return kept.slot_for(_SLOT, name)
