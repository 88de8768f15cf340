"""Keeps the checkpoint that a job is started over safe from that job, until a newer one is complete."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial

from msgspec.structs import replace

from stallwatch.checkpoints import (
    best_models,
    emptied,
    finished,
    job_logs,
    kept,
    names,
    older_saves,
    other_files,
    previous,
    refusals,
    trainings,
)
from stallwatch.checkpoints.ownership import Claims, idle_spans
from stallwatch.checkpoints.select import choose
from stallwatch.checkpoints.space import ProtectionSpace
from stallwatch.checkpoints.writes import Writes
from stallwatch.hook.site.stallwatch_hook.stores import CHOSEN
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice, Inventory
from stallwatch.model.job import Job
from stallwatch.model.policy import Checkpoints, Policy
from stallwatch.model.run import Moved, Run
from stallwatch.model.saves import ProtectedCheckpoint
from stallwatch.system import mounts
from stallwatch.system.text import abridge

UNCLAIMED = "unclaimed"  # the slot of a checkpoint with no known writer


class Protection:
    """A run's choice of a checkpoint, and its stores. Every method touches the disk, and hangs if that does."""

    def __init__(
        self, job: Job, policy: Policy, run: Run, say: Callable[[str], None], resumes: Callable[[], bool]
    ) -> None:
        """`resumes` says whether the job has a known way to resume."""
        self._job, self._policy, self._run, self._say, self._resumes = job, policy, run, say, resumes
        self.state_key = kept.slot_for("", str(job.state_dir))  # the same for all its runs
        self._lock = threading.Lock()
        self._is_narrowed = False  # the choice was made among the directories of one stage
        self.has_links = False  # a kept file shares its data with the job's

    def preview(self, directories: Sequence[str], settings: Checkpoints, act: bool = False) -> CheckpointChoice:
        run, protected = self._run, self._run.saves.protected
        claims = Claims(
            self._writes(),
            not run.saves.has_hook,
            run.saves.earlier_trainings,
            idle=idle_spans(run.attempts),
            has_saved_nothing=run.saves.sees_first_rank and not any(each.hooked for each in run.saves.written),
        )
        if protected:
            claims = claims._replace(protected=protected.path, supersedes=partial(self._supersedes, protected))
        before = Inventory(run.inventoried_dirs, run.earlier_checkpoints)
        choice = choose(directories, settings, run.started, run.rejected_checkpoints, act, before, claims)
        if not (choice.checkpoint or choice.broken or choice.moved):
            choice.unread, choice.unread_modified = other_files.latest_unread(run)
        if choice.unread:
            choice.notes.append(
                f"{choice.unread} has a name or format that stallwatch does not know, so it is not passed on. "
                "If it is a checkpoint, set checkpoints.glob to match its name."
            )
        return choice

    def choose(self, directories: Sequence[str]) -> CheckpointChoice:
        """Put back what the last attempt destroyed, choose, and clear the way."""
        with self._lock:
            self._is_narrowed = list(directories) != self._run.checkpoint_dirs
            moved = self._recover_finished() + self._recover(directories, restarts=True)
            moved += self._recover_older(directories)
            choice = self.preview(directories, self._policy.checkpoints, act=True)
            choice.moved = moved + choice.moved
            return choice

    def protect(self, choice: CheckpointChoice) -> str | None:
        """Protect the chosen checkpoint. Returns why that failed, if it did."""
        with self._lock:
            history, checkpoint = self._run.saves, choice.checkpoint
            old, copy = history.protected, kept.find(self._stores(), CHOSEN)
            is_same = bool(old and checkpoint and old.path == checkpoint.path and not choice.is_superseded)
            history.over_quota |= has_met_quota(self._run)
            if copy and (history.over_quota or not (is_same and copy.is_in_place)):
                copy.release()
                copy = None
            history.protected = self._describe(checkpoint, choice, old if is_same else None) if checkpoint else None
            if checkpoint:
                history.earlier_trainings = choice.earlier_trainings
                problem = self._check(copy) if copy else self._keep(checkpoint, history.key, CHOSEN)
            else:
                problem = self.keep_apart(choice.unclaimed, UNCLAIMED) if choice.unclaimed else None
            self._protect_the_rest(choice)
            return problem

    def review(self, directories: Sequence[str], continued: Sequence[kept.KeptCheckpoint] = ()) -> str | None:
        """While the job runs, let go of what a newer complete checkpoint has made idle.

        `continued` has the earlier run's checkpoint, if the job goes on from that. Returns why to stop the job, if so.
        """
        with self._lock:
            stores = self._stores()
            replaced = previous.list_previous(stores)
            if not (replaced or self._run.saves.protected or continued or stores):
                return None
            other_files.release_overtaken(self._run, stores)
            if self._run.saves.resumes:
                older_saves.release(stores)
            if self._run.saves.finished:
                finished.release_redone(self._run.saves, stores, self._look())
            choice = self._look(directories)
            if choice.checkpoint and choice.checkpoint.complete:
                previous.release_outdated(stores, replaced, choice.checkpoint)
                if choice.is_superseded:
                    self._release(stores)
                for copy in continued:
                    if (choice.checkpoint.step or 0) >= (copy.manifest.step or 0):
                        copy.release()
            return self._limit_space(stores)

    def end(self, directories: Sequence[str], succeeded: bool = False) -> None:
        """With no job running, put back what it destroyed and empty the stores."""
        with self._lock:
            stores = self._stores()
            if succeeded and self._has_saved_since(directories):
                self._release(stores)
            elif stores:
                self._recover_finished()
                self._recover(directories, restarts=False)
                self._recover_older(directories)
            finished.release_all(self._run.saves, stores)
            other_files.end(self._run, stores, succeeded, self._say)
            best_models.end(self._run, stores, lambda: self._look(directories).checkpoint, self._say)
            job_logs.end(stores, self._say)
            emptied.release(stores)
            previous.release_all(stores)
            if (copy := kept.find(stores, CHOSEN)) and copy.is_in_place:
                copy.release()

    def _limit_space(self, stores: Sequence[str]) -> str | None:
        """Keep to one checkpoint's space. Returns why to stop the job, if that would cost the work that it ignores."""
        space, protected = ProtectionSpace(stores), self._run.saves.protected
        if not space.is_exceeded:
            return None
        may_stop = self._policy.checkpoints.verify_resume and protected and not protected.loaded
        if may_stop and (destroyed := space.destroyed_anew()):
            return refusals.of_destruction(destroyed)
        space.shrink()
        return None

    def _protect_the_rest(self, choice: CheckpointChoice) -> None:
        """Keep the finished trainings, and the job's other files. A failure here is no reason not to start."""
        history, cwd = self._run.saves, self._job.cwd
        if history.over_quota:
            finished.release_all(history, self._stores())
            other_files.end(self._run, self._stores(), True, self._say)
            return
        self.has_links |= finished.protect(history, self._stores(), self._look() if self._is_narrowed else choice, cwd)
        saves = [*choice.broken, *filter(None, [choice.checkpoint])]
        of_finished = [path for each in history.finished.values() for path in each.paths]
        known = [*(path for each in saves for path in each.paths), *of_finished]
        is_hooked, may_copy = self._writes().is_hooked, choice.checkpoint is None
        self.has_links |= best_models.protect(self._run, self._stores(), choice.checkpoint, of_finished, cwd, is_hooked)
        self.has_links |= best_models.protect_stand_in(self._run, choice, cwd, is_hooked)
        self.has_links |= other_files.protect(self._run, self._stores(), known, cwd, is_hooked, may_copy)
        job_logs.protect(self._run, self._stores(), cwd)
        if choice.checkpoint:
            emptied.protect(self._run, self._stores(), choice.checkpoint, cwd)
        if choice.checkpoint and not history.resumes:
            settings, writes = self._policy.checkpoints, self._writes()
            self.has_links |= older_saves.protect(self._run, self._stores(), choice.checkpoint, settings, writes, cwd)

    def _look(self, directories: Sequence[str] | None = None) -> CheckpointChoice:
        """Choose quickly and change nothing. By default it covers all the run's directories."""
        directories = list(self._run.checkpoint_dirs) if directories is None else directories
        return self.preview(directories, replace(self._policy.checkpoints, checksums=False))

    def _recover_finished(self) -> list[Moved]:
        # One look for all: what is put back for one training must not change the verdict on the next.
        return finished.put_back(self._run.saves, self._stores(), cache(self._look), self._say)

    def _recover_older(self, directories: Sequence[str]) -> list[Moved]:
        if not older_saves.copies(stores := self._stores()):
            return []
        if self._run.saves.resumes or self._look(directories).is_superseded:  # then it has rotated them away
            older_saves.release(stores)
        return older_saves.put_back(stores, self._say)

    def _recover(self, directories: Sequence[str], restarts: bool) -> list[Moved]:
        stores, moved = self._stores(), []
        copy, replaced = kept.find(stores, CHOSEN), previous.list_previous(stores)
        if not replaced and (copy is None or copy.is_in_place):
            return []
        look = partial(self._look, directories)
        choice = look()
        # Complete files of two saves are of no use to a restart, but the newer may be the job's final weights.
        damaged = [each for each in choice.broken if each.complete is False or (restarts and not each.complete)]
        if restarts and choice.checkpoint and previous.is_cut_short(choice.checkpoint, replaced):
            damaged.append(choice.checkpoint)
        for broken in damaged:
            files = previous.save_before(broken, replaced)
            if files and (broken.resumable or _is_better(max(each.written for each in files), choice)):
                moved += previous.put_back(files, broken)
                moved += previous.displace_newer_weights(files, broken, choice)
                what = abridge(broken.paths)
                self._say(f"The job did not finish its save over {what}, so the save before is put back in its place.")
                choice = look()
        previous.release_all(stores)
        if copy and not copy.is_in_place:
            if choice.is_superseded:
                self._release(stores)
            elif copy.is_recoverable:
                is_emptied = not os.path.lexists(copy.original)
                moved += copy.put_back()
                self._say(f"Put {copy.original} back: the job overwrote or removed it before it had saved a newer one.")
                if is_emptied and (restored := emptied.put_back(stores)):
                    self._say(f"Put {abridge(restored)} back too.")
            else:
                copy.release()
                self._say(f"{copy.original} is lost: the job overwrote it in a way that the hook does not see.")
        return moved

    def _release(self, stores: Sequence[str]) -> None:
        if copy := kept.find(stores, CHOSEN):
            copy.release()
        older_saves.release(stores)
        emptied.release(stores)
        self._run.saves.protected = None

    def _has_saved_since(self, directories: Sequence[str]) -> bool:
        protected = self._run.saves.protected
        return protected is None or self._look(directories).saved_until > protected.saved_until

    def keep_apart(self, checkpoint: Checkpoint, slot: str) -> str | None:
        """Keep a checkpoint in the store that all the command's runs share, from which nothing is put back."""
        return self._keep(checkpoint, self.state_key, slot)

    def _keep(self, checkpoint: Checkpoint, key: str, slot: str) -> str | None:
        if self._run.saves.over_quota:
            return "the job has run into its disk quota"
        # A job that resumes never writes the same number again, and Orbax never writes in place.
        is_numbered = names.number_in(os.path.basename(checkpoint.path)) is not None
        is_left_alone = checkpoint.format == "orbax" or (is_numbered and slot == CHOSEN and self._resumes())
        is_adopted = self._policy.hook and not checkpoint.written  # no writer was seen; the hook knows these formats
        writes = self._writes()

        def may_link(file: str) -> bool:
            return is_left_alone or writes.is_hooked(file) or (is_adopted and names.is_state_file(file))

        try:
            return self._check(kept.keep(checkpoint.paths, checkpoint.step, key, slot, self._job.cwd, may_link))
        except OSError as error:
            return error.strerror or str(error)

    def _check(self, copy: kept.KeptCheckpoint) -> str | None:
        self.has_links |= copy.manifest.shares_files
        return "the disk has no room for a copy" if copy.manifest.exposed else None

    def _describe(
        self, checkpoint: Checkpoint, choice: CheckpointChoice, same: ProtectedCheckpoint | None
    ) -> ProtectedCheckpoint:
        if same:
            return replace(same, saved_until=max(same.saved_until, choice.saved_until), loaded=False)
        attempts = [each for each in self._run.attempts if each.started <= checkpoint.modified]
        # Both err late, so that a job which began again is not thought to have caught up.
        position = attempts[-1].position_by(checkpoint.modified) if attempts else None
        seconds = sum(min(each.ended or checkpoint.modified, checkpoint.modified) - each.started for each in attempts)
        return ProtectedCheckpoint(
            checkpoint.path,
            checkpoint.step,
            checkpoint.step_is_exact,
            choice.saved_until,
            has_optimizer=checkpoint.holds == "both",
            position=position,
            trained_seconds=seconds if attempts else None,
        )

    def _supersedes(self, old: ProtectedCheckpoint, new: Checkpoint) -> bool:
        if not self._run.attempts or trainings.training_of(new.path) in self._run.saves.earlier_trainings:
            return False
        attempt, stores = self._run.attempts[-1], self._stores()
        if any(
            each.cause == "resume-ignored" and each.action == "stop" and each.attempt == attempt.number
            for each in self._run.incidents
        ):
            return False
        if new.path == old.path and (copy := kept.find(stores, CHOSEN)) and copy.is_half_overwritten:
            return False
        if previous.is_mixed(new, previous.list_previous(stores)):
            return False
        if old.position is not None:
            has_caught_up = any(at > old.position for time, at in attempt.timeline if time <= new.written)
        else:
            has_caught_up = old.trained_seconds is not None and new.written - attempt.started > old.trained_seconds
        load_is_unseen = not self._run.saves.has_hook or not names.conventional(old.path).endswith(names.TORCH_SUFFIXES)
        return trainings.supersedes(new, old, has_caught_up, load_is_unseen and self._resumes())

    def _writes(self) -> Writes:
        history = self._run.saves
        ours = ((each, mounts.to_ours(each.pattern, history.mounts)) for each in history.written)
        return Writes(replace(each, pattern=path) for each, path in ours if path)

    def _stores(self) -> list[str]:
        history = self._run.saves
        paths = [mounts.to_ours(each.pattern, history.mounts) for each in history.written]
        paths += [history.protected.path] if history.protected else []
        directories = {os.path.dirname(path) for path in paths if path}
        return kept.find_stores(history.key, [*directories, *self._run.checkpoint_dirs, self._job.cwd])


def has_met_quota(run: Run) -> bool:
    return any(each.cause == "disk-full" and "quota" in each.summary.lower() for each in run.incidents)


def _is_better(written: float, choice: CheckpointChoice) -> bool:
    """Whether a save of this time should replace the choice. A job that reads last.pt must not be sent further back."""
    chosen = choice.checkpoint
    return chosen is None or chosen.holds != "both" or chosen.written < written or trainings.is_byproduct(chosen)
