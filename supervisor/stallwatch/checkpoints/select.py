"""Chooses the checkpoint to resume from, and clears the way for a job that picks its own."""

import os
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import accumulate

from stallwatch.checkpoints import names, trainings
from stallwatch.checkpoints.clearing import JudgedSave, clear_the_way, condemn_halves, finish_interrupted
from stallwatch.checkpoints.ownership import Claims, claimed, is_ours
from stallwatch.checkpoints.scan import without_bystanders
from stallwatch.checkpoints.search import find_series
from stallwatch.checkpoints.series import Save, Series
from stallwatch.checkpoints.trainings import SeriesSummary, recency
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice, Inventory
from stallwatch.model.policy import Checkpoints
from stallwatch.model.saves import WrittenPath


def choose(
    directories: Sequence[str],
    settings: Checkpoints,
    since: float | None,
    rejected: Collection[str] = (),
    act: bool = True,
    before: Inventory | None = None,
    claims: Claims | None = None,
) -> CheckpointChoice:
    """Choose the latest complete checkpoint of the run that began at `since`; None accepts any run's.

    `rejected` ones are passed over if an earlier one is complete. With `act` false, nothing changes on disk.
    With no `claims`, all that has appeared since the run began counts as its own.
    """
    choice = CheckpointChoice()
    if act:
        finish_interrupted(directories, choice)
    found = _RunSaves(directories, settings, since, before, claims)
    refused = {os.path.realpath(path) for path in rejected}
    verdicts = found.judge(refused)
    choice.saved_until = max((verdict.checkpoint.modified for verdict in verdicts), default=0.0)
    protected = None
    if claims and claims.protected:
        choice.is_superseded = any(claims.supersedes(one.checkpoint) for one in verdicts if one.checkpoint.resumable)
        if not choice.is_superseded and (protected := found.at(claims.protected)):
            verdicts = found.judge(refused, protected)

    condemn_halves(verdicts)
    _pick(verdicts, found, protected, choice)
    verdicts.sort(key=lambda verdict: verdict.checkpoint is not choice.checkpoint)
    _explain(verdicts, choice)
    _warn_of_earlier_run(verdicts, found.foreign, choice)
    if choice.checkpoint is None and (unclaimed := found.newest_unclaimed()):
        choice.unclaimed = unclaimed
        adopt = " --set checkpoints.adopt=true" if claims and claims.has_saved_nothing else ""
        choice.notes.append(
            f"{unclaimed.path} is not used, because nothing shows that this job wrote it. "
            f"If it did, give --checkpoints {os.path.dirname(unclaimed.path)}{adopt}."
        )
    if act:
        clear_the_way(verdicts, lambda path: found.is_in_time(path, os.lstat(path).st_mtime), choice)
    return choice


class _RunSaves:
    """The saves under some directories, sorted into the run's own, an earlier run's and a neighbour's."""

    def __init__(
        self,
        directories: Sequence[str],
        settings: Checkpoints,
        since: float | None,
        before: Inventory | None,
        claims: Claims | None,
    ) -> None:
        adopts = since is None or settings.adopt
        self.is_in_time = partial(is_ours, since=None if adopts else since, before=before)
        self.earlier_trainings = claims.earlier_trainings if claims else ()
        time_of_save = claims.time_of_save if claims else float
        everything = (Series(candidates, settings) for candidates in find_series(directories, settings))
        self._series = [series for series in everything if series.holds_training_state]
        saves = [save for series in self._series for save in series.saves]
        self._new: dict[Save, WrittenPath | None] = {
            save: claims.writes.of_checkpoint(save.candidate.paths) if claims else None
            for save in saves
            if since is not None and is_ours(save.candidate.path, save.inspection.modified, since, before)
        }
        own = claimed(self._new, settings, claims) if claims else set(self._new)
        self._unclaimed = [save for save in self._new if save not in own]
        self.foreign = [] if adopts else [save for save in saves if save not in self._new]
        self._series_of = {save: series for series in self._series for save in series.saves}
        self._own_series = []
        self._times: dict[Save, float] = {}
        for series in self._series:
            if kept := [save for save in series.saves if save in own or (adopts and save not in self._new)]:
                # Stable, so numbers break the ties.
                series.saves = sorted(kept, key=lambda save: time_of_save(self._written(save)))
                # Copied saves keep that order when they are compared by their times.
                self._times |= zip(series.saves, accumulate(map(self._written, series.saves), max), strict=True)
                self._own_series.append(series)
        self._judged: dict[Save, Checkpoint] = {}
        self._by_path = {save.candidate.path: save for series in self._own_series for save in series.saves}

    def at(self, path: str) -> Save | None:
        return self._by_path.get(path)

    def judge(self, refused: set[str], protected: Save | None = None) -> list[JudgedSave]:
        """Judge the latest saves of each series, and return them newest first."""
        verdicts = [one for series in self._own_series for one in self._newest_first(series, refused, protected)]
        return sorted(verdicts, key=lambda verdict: recency(verdict.checkpoint), reverse=True)

    def summaries(self, verdicts: Sequence[JudgedSave]) -> list[SeriesSummary]:
        """Sum up each series by the first of its verdicts."""
        found: dict[Series, SeriesSummary] = {}
        for latest in (verdict.checkpoint for verdict in verdicts):
            save = self._by_path[latest.path]
            first = (series := self._series_of[save]).saves[0]
            is_counted_by_name = save.number is not None and save.number.value == latest.step
            first_step = first.number.value if first.number and is_counted_by_name else latest.step
            found.setdefault(series, SeriesSummary(latest, self._written(first), first_step, self._new.get(save)))
        return list(found.values())

    def newest_unclaimed(self) -> Checkpoint | None:
        for save in sorted(self._unclaimed, key=self._written, reverse=True)[:4]:
            if save in (series := self._series_of[save]).saves and (checkpoint := series.judge(save)).resumable:
                return checkpoint
        return None

    def _written(self, save: Save) -> float:
        """An earlier run's files may have been copied, so their times say nothing."""
        return save.written if save in self._new else 0.0

    def _newest_first(self, series: Series, refused: set[str], protected: Save | None) -> Iterator[JudgedSave]:
        """Judge saves until two can be resumed from. Only what is newer than the first stands in the way."""
        saves, good = series.saves[::-1], 0
        if protected in saves:  # of what came after it, only the incomplete count
            at = saves.index(protected)
            saves = [*(save for save in saves[:at][:2] if self._checkpoint(save).complete is False), *saves[at:]]
        for save in saves:
            checkpoint = self._checkpoint(save)
            is_rejected = bool(refused) and any(os.path.realpath(path) in refused for path in save.candidate.paths)
            in_the_way = not good and checkpoint.complete is False
            yield JudgedSave(save.candidate, checkpoint, is_rejected, in_the_way, save.inspection.movable)
            good += checkpoint.resumable and not is_rejected
            if good == 2:
                return

    def _checkpoint(self, save: Save) -> Checkpoint:
        if save not in self._judged:
            self._judged[save] = checkpoint = self._series_of[save].judge(save)
            checkpoint.written = self._times[save]
            checkpoint.holds = save.holds() if checkpoint.resumable else "both"
            if checkpoint.resumable and self._is_partly_earlier(save, checkpoint):
                checkpoint.complete, checkpoint.resumable = None, False
                checkpoint.reason = "this run began to overwrite an earlier run's checkpoint, and did not finish"
                checkpoint.written = checkpoint.modified
            if checkpoint.resumable and self._is_dump(save):
                checkpoint.resumable, checkpoint.reason = False, "the job saved it as it failed"
        return self._judged[save]

    def _is_partly_earlier(self, save: Save, checkpoint: Checkpoint) -> bool:
        """Whether its marker is an earlier run's, or just one of its weights and its optimizer."""
        is_new, files = partial(self.is_in_time, checkpoint.path), save.inspection.files
        if checkpoint.committed and not is_new(checkpoint.committed):
            return True
        return names.is_one_half((name for name, status in files.items() if is_new(status.st_mtime)), files)

    def _is_dump(self, save: Save) -> bool:
        """Whether it was saved for a post-mortem. A save from an error's handler serves if there is none as good."""

        def is_from_handler(each: Save) -> bool:
            return (writer := self._new.get(each)) is not None and writer.occasion == "failure"

        others = [series.saves[-1] for series in self._own_series if series is not self._series_of[save]]
        is_named = bool(names.DUMP.search(save.candidate.name))
        if not is_from_handler(save):  # `bad` may also be a word of the experiment's name
            alike = [each for each in others if not names.DUMP.search(each.candidate.name)]
            return is_named and len(self._series_of[save].saves) == 1 and bool(alike)
        regular = [each for each in others if not is_from_handler(each)]
        return is_named or any(each.holds() in ("both", save.holds()) for each in regular)


def _pick(verdicts: list[JudgedSave], found: _RunSaves, protected: Save | None, choice: CheckpointChoice) -> None:
    """Put the best checkpoint and the one before it in `choice`. A rejected one is the last resort."""
    # last.ckpt is the same state as its numbered duplicate, and would fail in the same way.
    duplicates = {_identity(one) for one in verdicts if one.rejected and one.checkpoint.step is not None}
    for verdict in verdicts:
        verdict.rejected = verdict.checkpoint.resumable and (verdict.rejected or _identity(verdict) in duplicates)
    choice.broken = [verdict.checkpoint for verdict in verdicts if not verdict.checkpoint.resumable]
    good = [verdict for verdict in verdicts if verdict.checkpoint.resumable and not verdict.rejected]
    if not good and (last_resort := [verdict for verdict in verdicts if verdict.rejected]):
        for verdict in last_resort:
            verdict.rejected = False
        good = last_resort[:1]
        choice.notes.append(f"{good[0].checkpoint.path} is used again, because no earlier checkpoint is complete.")
    if not good:
        return
    summaries = found.summaries(good)
    standing = (each for each in summaries if protected and each.latest.path == protected.candidate.path)
    chosen = next(standing, None) or trainings.current(summaries)
    choice.checkpoint, choice.stage = chosen.latest, chosen.writer.stage if chosen.writer else None

    own = trainings.training_of(chosen.latest.path)
    begun = found.summaries([one for one in verdicts if one.checkpoint.format not in ("export", "unknown")])
    known = {*found.earlier_trainings} - {own}  # across attempts, the signs no longer show
    others = [
        each
        for each in begun
        if each.latest is not chosen.latest
        and (trainings.training_of(each.latest.path) in known or trainings.are_apart(each, chosen))
    ]
    stages = {each.latest.path: each.writer.stage if each.writer else None for each in others}
    rivals = {path for path, stage in stages.items() if None in (stage, choice.stage) or stage == choice.stage}
    choice.rivals = sorted({*map(trainings.training_of, rivals)} - {own})
    for each in summaries:
        choice.by_training.setdefault(trainings.training_of(each.latest.path), []).append(each.latest)
    apart = {*map(trainings.training_of, stages)} & choice.by_training.keys()
    choice.earlier_trainings = sorted((apart | known) - {own})
    choice.earlier_stages = sorted({stage for stage in stages.values() if stage is not None})
    choice.script = chosen.writer.script if chosen.writer else ""
    for script in {each.writer.script for each in others if each.writer} - {"", choice.script}:
        if theirs := [each for each in summaries if each.writer and each.writer.script == script]:
            choice.by_script[script] = trainings.current(theirs).latest.path
    steps_back = (one.checkpoint for one in good if _is_step_back(one.checkpoint, choice))
    choice.earlier = min(steps_back, key=trainings.is_byproduct, default=None)


def _is_step_back(checkpoint: Checkpoint, choice: CheckpointChoice) -> bool:
    """Whether this is an earlier state of the chosen checkpoint's training, from which it could resume as well."""
    chosen = choice.checkpoint
    if chosen is None or checkpoint is chosen or checkpoint.holds != chosen.holds:
        return False
    is_twin = checkpoint.step is not None and checkpoint.step == chosen.step
    return not is_twin and trainings.training_of(checkpoint.path) not in choice.earlier_trainings


def _identity(verdict: JudgedSave) -> tuple[str, int | None]:
    return verdict.candidate.directory, verdict.checkpoint.step


def _explain(verdicts: list[JudgedSave], choice: CheckpointChoice) -> None:
    """Add to `choice` the weights that can be salvaged, and notes on what could not be proved."""
    chosen = choice.checkpoint
    incomplete = [one.checkpoint for one in verdicts if one.incomplete and one.checkpoint.format != "export"]
    choice.usable_weights = [path for one in incomplete if _is_newer(one, chosen) for path in one.usable]
    if chosen and chosen.complete is None:
        choice.notes.append(f"{chosen.path} could not be proved complete: {chosen.reason}.")
    for other in without_bystanders([verdict.checkpoint for verdict in verdicts]):
        if other.complete is None and not other.resumable and _is_newer(other, chosen):
            choice.notes.append(f"{other.path} is neither used nor moved: {other.reason}.")
            break


def _warn_of_earlier_run(verdicts: list[JudgedSave], foreign: list[Save], choice: CheckpointChoice) -> None:
    step = choice.checkpoint.step if choice.checkpoint and choice.checkpoint.step is not None else -1
    directories = {verdict.candidate.directory for verdict in verdicts}
    higher = [
        (save.number.value, save.candidate.path)
        for save in foreign
        if save.number and save.number.value > step and (not directories or save.candidate.directory in directories)
    ]
    if higher:
        choice.notes.append(
            f"{max(higher)[1]} is from before this run and is left alone, but a job that picks its own newest "
            "checkpoint will take it. Use a new directory, or set checkpoints.adopt to resume from it."
        )


def _is_newer(checkpoint: Checkpoint, chosen: Checkpoint | None) -> bool:
    return chosen is None or recency(checkpoint) > recency(chosen)
