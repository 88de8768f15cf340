"""Chooses and protects the checkpoint for each start, and tells the attempt of it."""

import contextlib
import math
import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from stallwatch.checkpoints import arguments, refusals, writes
from stallwatch.checkpoints.arguments import mentions_resume
from stallwatch.journal.store import load_run
from stallwatch.journal.writer import EARLIER_RUNS
from stallwatch.judge.resume import ResumeCheck, position_of_checkpoint, without_epochs
from stallwatch.loop.offering import checkpoint_variables, how_given
from stallwatch.loop.save_tracker import SaveTracker
from stallwatch.loop.save_watcher import SaveWatcher
from stallwatch.loop.shells import shell_code
from stallwatch.loop.sources import find_sources
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice
from stallwatch.model.events import Event
from stallwatch.model.job import Job
from stallwatch.model.policy import Policy
from stallwatch.model.run import Run
from stallwatch.model.saves import WrittenPath
from stallwatch.model.updates import Update
from stallwatch.progress.files import FileWatcher, Kind
from stallwatch.system import mounts
from stallwatch.system.calls import BackgroundCall, PeriodicCall
from stallwatch.system.clock import Clock
from stallwatch.system.errors import StallwatchError

if TYPE_CHECKING:
    from stallwatch.checkpoints.earlier_runs import EarlierRuns
    from stallwatch.checkpoints.protection import Protection

_INVENTORY_SECONDS = 30.0
_STATE_SECONDS = 5.0
_END_SECONDS = 30.0
_REVIEW_SECONDS, _BUSY_REVIEW_SECONDS = 1.0, 30.0  # after a save has ended; for a job that never stops saving
_CHOICE_SECONDS = 3600.0  # with checksums, it reads whole checkpoints
_HOOKED_FORMATS = ("trainer", "lightning", "composer")

_Result = TypeVar("_Result")


class Checkpointing:
    """All that the loop does with checkpoints. What touches the disk runs in calls that can be abandoned."""

    def __init__(self, job: Job, policy: Policy, run: Run, say_once: Callable[[str], None], clock: Clock) -> None:
        self._run, self._settings, self._say_once, self._clock = run, policy.checkpoints, say_once, clock
        self._job, self._policy, self._history = job, policy, run.saves
        self._history.key = self._history.key or os.urandom(6).hex()
        self._tracker = SaveTracker(job, policy, run, say_once)
        self._files = SaveWatcher(self._tracker, FileWatcher(policy.progress.files, run.checkpoint_dirs), clock)
        self._reviews = PeriodicCall(self._review, clock)
        self._unreviewed_since: float | None = None
        self._knows_earlier_run = self._has_protected = False
        self._choice = CheckpointChoice()
        self._chose_later_stage = False
        self._check: ResumeCheck | None = None
        self._has_stepped = False
        self.objection = ""  # why the restarted job must not go on

    @property
    def resume_check(self) -> ResumeCheck | None:
        """The check that this attempt has resumed, until that is settled."""
        return None if self._check is None or self._check.settled else self._check

    def take_inventory(self, told_to_end: Callable[[], bool] = bool) -> str | None:
        """Before a new run, list the checkpoints that are there, and protect the last run's.

        Returns why the job must not be started, if so.
        """
        if found := BackgroundCall(self._inventory, self._clock).wait(_INVENTORY_SECONDS):
            self._run.inventoried_dirs, self._run.earlier_checkpoints = found
            if self._settings.adopt and not self._run.checkpoint_dirs:
                self._say_once("There is nothing to adopt: the command names no output folder. Give --checkpoints.")
        return self._protect_earlier_run(told_to_end) if self._run.mode == "enforce" else None

    def learn(self, update: Update) -> bool:
        """Pick up what an update says of checkpoints and of resuming. True if the journal should be saved."""
        for event in update.events:
            self._learn_hand_over(event)
        return self._tracker.learn(update)

    def changed_files(self, every: float) -> set[Kind]:
        """Return the kinds of file that have grown. After a save, let go of what it has made idle."""
        kinds = self._files.changed_files(every)
        if "checkpoint" in kinds:
            self._unreviewed_since = self._unreviewed_since or self._files.written_at
        self._review_if_due()
        return kinds

    def saving(self, until: float) -> bool:
        return self._files.saving(until)

    def preview(self) -> CheckpointChoice:
        """Return what a restart would find, and change nothing. It hangs if the storage does."""
        return self._protection.preview(self._directories()[0], replace(self._settings, checksums=False))

    def choose(self, act: bool, told_to_end: Callable[[], bool]) -> tuple[CheckpointChoice | None, str | None]:
        """Return the choice, or else why the job must not be started.

        With `act`, what the job destroyed is put back, incomplete checkpoints are moved, and the choice is protected.
        """
        if told_to_end():
            return None, None
        call = self._patiently(partial(self._choose, act), told_to_end)
        if call.value is None:
            risk = "a start from scratch could overwrite them"
            return None, f"its checkpoints could not be examined ({call.problem}), and {risk}"
        choice, refusal = call.value
        moved = {each.source for each in choice.moved}
        self._run.rejected_checkpoints = [path for path in self._run.rejected_checkpoints if path not in moved]
        for note in choice.notes:
            self._say_once(note)
        if act and not refusal:
            self._protect_earlier_run(told_to_end)
        return (None, refusal) if refusal else (choice, None)

    def is_expected_to_load(self, checkpoint: Checkpoint | None) -> bool:
        """Whether anything shows that a restarted job takes up its checkpoint."""
        history, is_hooked = self._history, checkpoint is not None and checkpoint.format in _HOOKED_FORMATS
        is_handed_over = is_hooked and history.has_hook and self._settings.auto_resume
        return self._tracker.can_resume or history.resumes or is_handed_over

    def is_given(self, checkpoint: Checkpoint) -> bool:
        """Whether the restarted job is pointed at this very checkpoint. One that is not may well pick another."""
        history, settings = self._history, self._settings
        if arguments.names_checkpoint(self._job.command, settings.resume_args, checkpoint.path):
            return True
        is_hooked = checkpoint.format in _HOOKED_FORMATS and history.has_hook
        return history.reads_variable or (is_hooked and settings.auto_resume and not settings.resume_args)

    def may_resume_each_training(self) -> bool:
        """Whether anything shows that each fold or stage of a restarted job can take up its own checkpoint."""
        stages = self._tracker.stages
        return (self._tracker.can_resume or self._history.resumes) and not stages.reuse_a_directory

    def variables(self, checkpoint: Checkpoint | None) -> dict[str, str]:
        """Return what the hook and the agents need to know for an attempt. The path is as the job sees it."""
        may_keep = self._run.mode == "enforce" and not self._history.over_quota
        found = {"STALLWATCH_STORE": self._history.key} if may_keep else {}
        if self._has_protected and self._protection.has_links:
            found["STALLWATCH_LINKED"] = "1"
        if self._has_protected and self._earlier_runs.directory:
            found["STALLWATCH_EARLIER_DIR"] = self._earlier_runs.directory
        if checkpoint and self._settings.verify_resume:
            found |= how_given(checkpoint, self._job.command, self._settings.resume_args, self._history)
        return found | (checkpoint_variables(checkpoint, self._choice, self._run) if checkpoint else {})

    def close(self, succeeded: bool) -> None:
        """At the end of a run whose job has ended, put back what that destroyed, and let go of the rest."""
        attempts = self._run.attempts
        if self._run.mode == "enforce" and attempts and attempts[-1].ended is not None:
            call = BackgroundCall(partial(self._end, succeeded), self._clock)
            call.wait(_END_SECONDS)
            if call.problem:
                self._say_once(f"A protected checkpoint may be left in .stallwatch-kept-* ({call.problem}).")

    def begin_attempt(self, checkpoint: Checkpoint | None) -> None:
        """Set up the resume check for the attempt that is about to start."""
        self._check, self._has_stepped, self.objection = None, False, ""
        self._reviews.collect()  # its verdict is of the attempt before
        self._tracker.begin_attempt()
        # Before a later stage resumes, the earlier ones rightly begin at step 0.
        if not (checkpoint or self._choice.unread) or not self._settings.verify_resume or self._chose_later_stage:
            return
        attempts = [each for each in self._run.attempts if each.timeline]
        before = next((each for each in reversed(self._run.incidents) if each.position), None)
        runs_through = bool(before and before.epoch is not None and attempts and not attempts[-1].resets)
        attempts = list(map(without_epochs, attempts)) if runs_through else attempts
        step = checkpoint.step if checkpoint and checkpoint.step_is_exact else None
        written = checkpoint.modified if checkpoint else self._choice.unread_modified
        expected = position_of_checkpoint(step, written, attempts, attempts[-1].resets) if attempts else None
        if expected or (checkpoint and checkpoint.format in _HOOKED_FORMATS):
            first_logged = min((each.timeline[0][1] for each in attempts), default=0)
            self._check = ResumeCheck(expected or None, before, first_logged, self._run.pace, step)
            self._check.runs_through_epochs = runs_through

    @cached_property
    def _protection(self) -> "Protection":
        return self._protection_of(self._run)

    @cached_property
    def _earlier_runs(self) -> "EarlierRuns":
        from stallwatch.checkpoints.earlier_runs import EarlierRuns

        return EarlierRuns(self._run, self._job.cwd, self._settings, self._protection)

    def _protection_of(self, run: Run) -> "Protection":
        from stallwatch.checkpoints.protection import Protection

        return Protection(self._job, self._policy, run, self._say_once, lambda: self._tracker.can_resume)

    def _learn_hand_over(self, event: Event) -> None:
        if event.event == "from-scratch" and self._check:
            self._check.trainer_starts_afresh(event.name, event.checkpoint or "")
        elif event.event == "resumed":
            self._check = None
            self._say_once(f"Handed {event.checkpoint} to the job's {event.name} trainer to resume from.")
        elif event.event == "mixed-up":
            self.objection = refusals.of_mixup(event.reason)
        elif event.event == "not-resumed":
            self._say_once(f"Did not hand {event.checkpoint} to a {event.name} trainer: {event.reason}.")

    def _review_if_due(self) -> None:
        self.objection = self._reviews.collect() or self.objection
        if self._has_protected and not self._has_stepped and self._run.attempts[-1].first_step_at:
            self._has_stepped, self._unreviewed_since = True, self._clock.now()  # it may have emptied its folder
        since, now = self._unreviewed_since, self._clock.now()
        # Until the resume is checked, a new save may be that of a job which has begun again.
        if since is None or self._reviews.busy or self._run.mode != "enforce" or self.resume_check:
            return
        if now - self._files.written_at >= _REVIEW_SECONDS or now - since >= _BUSY_REVIEW_SECONDS:
            self._reviews.begin_every(_REVIEW_SECONDS, longest=_BUSY_REVIEW_SECONDS)
            self._unreviewed_since = None if self._reviews.busy else since

    def _review(self) -> str | None:
        directories = self._directories()[0]
        return self._protection.review(directories, self._earlier_runs.continued(directories))

    def _end(self, succeeded: bool) -> None:
        self._tracker.follow_hints()
        if self._run.checkpoint_dirs or self._history.written or self._has_protected:
            self._protection.end(self._directories()[0], succeeded)
            self._earlier_runs.end(self._run.checkpoint_dirs, self._say_once)

    def _inventory(self) -> tuple[list[str], dict[str, float]]:
        self._files.scan()
        directories = self._run.checkpoint_dirs
        if not any(os.path.isdir(each) and os.listdir(each) for each in directories):
            return [os.path.realpath(each) for each in directories], {}
        from stallwatch.checkpoints.ownership import inventory

        found = inventory(directories, self._settings)
        return found.directories, found.modified

    def _directories(self) -> tuple[list[str], bool]:
        """Return the directories to choose from, and whether they are of a later stage of the job than the first."""
        self._tracker.follow_hints()
        settings = replace(self._settings, checksums=False)
        for theirs in self._tracker.stages.later() if self._settings.dir == "auto" else []:
            folders = [path for each in theirs if (path := mounts.to_ours(each, self._history.mounts))]
            protected = self._history.protected
            holds_protected = protected and any(protected.path.startswith(f"{each}/") for each in folders)
            if holds_protected or self._protection.preview(folders, settings).checkpoint:
                return folders, True
        return list(self._run.checkpoint_dirs), False

    def _choose(self, act: bool) -> tuple[CheckpointChoice, str | None]:
        """Return the choice, and why the job must not be started with it, if so."""
        directories, is_later = self._directories()
        protection = self._protection
        choice = protection.choose(directories) if act else protection.preview(directories, self._settings)
        self._chose_later_stage = is_later or bool(choice.earlier_trainings)
        self._choice = choice
        history, checkpoint = self._history, choice.checkpoint
        job = self._job
        sources = find_sources(job.command, job.cwd, job.environment) if act else []
        shell, python = shell_code(job.command, sources), [each.text for each in sources if each.kind == "python"]
        checks_script = act and self._run.attempts and self._settings.verify_resume
        if checks_script and (refusal := refusals.of_backup_rotation(shell) or self._refuse_copy_out(shell, choice)):
            return choice, refusal
        began = next((each.first_step_at for each in self._run.attempts if each.first_step_at), math.inf)
        if checks_script and self._settings.resume_args and choice.unread_modified > began:
            return choice, refusals.of_unknown_format(choice.unread)
        self._has_protected |= act
        if act and checkpoint is None:
            protection.protect(choice)
        if not act or checkpoint is None:
            return choice, None
        if choice.stage is None:
            choice.stage = arguments.stage_saving_to(self._job.command, self._job.cwd, checkpoint.path)
        commands = {each.stage for each in history.written} - {None}
        if len(self._tracker.stages.later()) >= max(len(commands), 1):  # one command runs several trainers
            choice.rivals = choice.rivals or [
                folders[0] for folders in self._tracker.stages.all() if folders != directories
            ]
        if refusal := refusals.of_shared_argument(job.command, self._settings.resume_args, choice, shell, python[:1]):
            return choice, refusal
        is_shared = checks_script and history.follows_training and not choice.earlier_trainings
        if is_shared and how_given(checkpoint, job.command, self._settings.resume_args, history):
            return choice, refusals.of_mixup(f"{checkpoint.path} is of a later training of its script than the first")
        if not history.has_hook:  # the hook may run in the next attempt
            self._tracker.note_written(WrittenPath(mounts.to_theirs(checkpoint.path, history.mounts)))
        problem = protection.protect(choice)
        if problem is None:
            return choice, None
        if self.is_expected_to_load(checkpoint) or not self._settings.verify_resume:
            self._say_once(f"{checkpoint.path} is not protected from the restart: {problem}.")
            return choice, None
        return choice, refusals.of_unprotected(checkpoint.path, problem)

    def _refuse_copy_out(self, shell: str, choice: CheckpointChoice) -> str | None:
        if not (shell and self._history.written and self._run.has_trained):
            return None
        are_gone = choice.checkpoint is None and writes.are_gone(self._run)
        return refusals.of_copy_out(shell, are_gone, self.is_expected_to_load(choice.checkpoint))

    def _patiently(self, work: Callable[[], _Result], told_to_end: Callable[[], bool]) -> BackgroundCall[_Result]:
        call = BackgroundCall(work, self._clock)
        while not call.done and call.age < _CHOICE_SECONDS and not told_to_end():
            call.wait(call.age + 0.1)
        return call

    def _protect_earlier_run(self, told_to_end: Callable[[], bool]) -> str | None:
        """Protect the checkpoint of the run before this one, unless that succeeded. Returns why not to start, if so."""
        if self._knows_earlier_run or self._settings.adopt:
            return None
        self._knows_earlier_run = True
        earlier = BackgroundCall(partial(_earlier_run, self._job.state_dir), self._clock).wait(_STATE_SECONDS)
        if earlier is None or earlier.outcome == "succeeded" or not earlier.checkpoint_dirs:
            return None
        self._has_protected = True
        protect = partial(self._earlier_runs.protect, earlier, self._protection_of(earlier))
        failure = self._patiently(protect, told_to_end).value
        if failure is None:
            return None
        checkpoint, problem = failure
        if self._run.attempts or mentions_resume(self._job.command) or not self._settings.verify_resume:
            self._say_once(f"{checkpoint.path}, of the run before, is not protected from this one: {problem}.")
            return None
        return refusals.of_unprotected_earlier_run(checkpoint.path, problem)


def _earlier_run(state_dir: Path) -> Run | None:
    """Read the latest of the archived runs that started its job."""
    numbered = (each for each in state_dir.glob(f"{EARLIER_RUNS}/*") if each.name.isdecimal())
    for folder in sorted(numbered, key=lambda each: int(each.name), reverse=True):
        with contextlib.suppress(StallwatchError):
            if (run := load_run(folder)) and run.attempts:
                return run
    return None
