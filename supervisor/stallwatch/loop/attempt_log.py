"""What one attempt has shown so far: its output, its events and its progress."""

import math
import re

from stallwatch.journal.writer import mark_position
from stallwatch.loop.python_loops import DrivenScripts, epochs_begin_again
from stallwatch.loop.python_trainings import PythonTrainings
from stallwatch.loop.scripts import Scripts
from stallwatch.model.events import Event
from stallwatch.model.run import Attempt
from stallwatch.model.updates import Update
from stallwatch.progress.signals import ProgressSignals
from stallwatch.system.clock import Clock

_KEPT_BYTES = 256 << 10
_FIRST_SCRIPTS = 64
_PAUSE_SECONDS = 6.0  # a pause is announced again and again, so one whose process has died lapses


class AttemptLog:
    """Reads progress from an attempt's updates, and keeps the tail of its output. Processes are (host, pid)."""

    def __init__(self, attempt: Attempt, patterns: tuple[str, ...], clock: Clock) -> None:
        self.attempt, self._clock = attempt, clock
        self.progress = ProgressSignals(patterns)
        self.health = self.progress.log.health
        self.health.sickness, self.health.printed = attempt.sickness, (attempt.started, attempt.started)
        self.reading, self.stepped = self.progress.reading, False
        self.script_ends: dict[tuple[str, int], str | None] = {}  # of the attempt's first Python processes
        self.scripts, self.driven = Scripts(), DrivenScripts()
        self.trainings = PythonTrainings()
        self.saved_since_step = self._has_logged_loss = False
        self._pauses: dict[tuple[str, int], float] = {}
        self._tail = bytearray()
        self._cut = False
        self._channel = 0
        self._counted_at = math.inf  # when the step last changed
        self.has_later_trainer = False  # one has begun since then
        self._has_later_script = False  # or a script has, after the one that trained
        self._has_ended_training = self._epoch_has_fallen = False

    @property
    def text(self) -> str:
        text = self._tail.decode(errors="replace")
        # Half a secret would not be recognised, so the cut line goes.
        return re.sub(r"\A[^\r\n]{0,4096}", "", text) if self._cut else text

    @property
    def position(self) -> int | None:
        return self.reading.position if self.reading.position is not None else self.progress.optimizer_steps or None

    @property
    def steps_left(self) -> int | None:
        reading = self.reading
        return reading.total - (reading.step or 0) if reading.total and not reading.resets else None

    @property
    def step_is_doubtful(self) -> bool:
        """Whether the step may be none, or is of another script or trainer than the one that failed."""
        is_of_other = self._has_later_script or self.scripts.step_is_of_another(self._counted_at)
        is_of_other |= bool(self.driven.failed and self.driven.finished_before_latest)
        return self.reading.step_is_doubtful or is_of_other or self.has_later_trainer

    @property
    def last_save_is_of_later_training(self) -> bool:
        """Whether a driver's later script made it, or a new optimizer with no count to show that it only carries on."""
        reading = self.reading
        if self.driven.finished_before_latest:
            return True
        if not self.trainings.save_is_of_later_optimizer:
            return False
        if reading.epoch is None:
            return reading.step is None or reading.resets
        return self._epoch_has_fallen or epochs_begin_again(self.text)

    @property
    def paused(self) -> bool:
        """Whether a process of the job has asked for a pause."""
        self._pauses = {key: when for key, when in self._pauses.items() if self._clock.now() - when < _PAUSE_SECONDS}
        return bool(self._pauses)

    def add(self, update: Update) -> None:
        self.health.printed = (self.health.printed[1], self._clock.unix_time())
        for part in update.by_script():
            self._add_part(part)

    def _add_part(self, update: Update) -> None:
        if update.output and update.output[0].script:
            self.progress.log.begin_script()
        for output in (each for each in update.output if not each.script):
            if output.after_gap:
                self.progress.log.skip(output.channel)
            if not output.echo:
                self.progress.log.feed(output.data, output.channel)
            if output.channel != self._channel and self._tail and not self._tail.endswith(b"\n"):
                self._tail += b"\n"
            self._channel = output.channel
            self._tail += output.data[-_KEPT_BYTES - 1 :]
        if not update.output or update.ended:
            self.progress.log.flush()
        self._cut |= len(self._tail) > _KEPT_BYTES
        del self._tail[:-_KEPT_BYTES]
        has_new_trainer = has_new_script = False
        for event in update.events:
            has_new_trainer |= event.event == "trainer" and self.trainings.just_ended is not None
            has_new_script |= event.event == "hello" and event.name.endswith(".py") and self._has_ended_training
            self._has_ended_training |= event.event == "goodbye" and event.how == "clean" and bool(event.step)
            self._has_ended_training &= event.event != "optimizer"
            self._add_event(event)
        if skips := [event for event in update.events if event.event == "skipped"]:
            self.health.see_skips([(event.step or 0, event.scale) for event in skips])
        self.attempt.sickness = self.health.suspicion if update.ended else self.health.sickness
        advances, count = self.reading.step_advances, (self.reading.step, self.reading.position)
        self.refresh()
        self.saved_since_step &= self.reading.step_advances == advances
        self.saved_since_step |= any(event.event == "saved" for event in update.events)
        has_loss = any(b"loss" in output.data[-4096:].lower() for output in update.output)
        starter = update.output[0].script if update.output else 0
        self.scripts.add(update.events, self.reading.step_advances - advances, has_loss, self._clock.now(), starter)
        if count != (self.reading.step, self.reading.position):
            self._counted_at, self.has_later_trainer, self._has_later_script = self._clock.now(), False, False
        self.has_later_trainer |= has_new_trainer
        self._has_later_script |= has_new_script
        self._has_logged_loss |= has_loss and self.reading.step_advances > advances
        is_unsaved = self.stepped and not self.saved_since_step and self.steps_left != 0
        self.attempt.has_unsaved_steps = is_unsaved and not self.scripts.training_is_over()

    def refresh(self) -> None:
        """Take a new reading of the progress, and note it in the attempt's record."""
        before, attempt, now = self.reading, self.attempt, self._clock.unix_time()
        self.reading, self.stepped = self.progress.reading, self.progress.stepped
        self._epoch_has_fallen |= (self.reading.epoch or 0) < (before.epoch or 0)
        if self.reading.advances != before.advances:
            attempt.last_progress_at = now
        if self.stepped and self.reading.step_advances != before.step_advances:
            attempt.last_step_at = now
        if self.stepped and attempt.first_step_at is None:
            attempt.first_step_at = now
        attempt.resets, attempt.step, attempt.total = self.reading.resets, self.reading.step, self.reading.total
        attempt.peak_step = max(attempt.peak_step, attempt.step or 0)
        if attempt.step and attempt.first_epoch is None:
            attempt.first_epoch = self.reading.epoch
        if before.step and attempt.step and (moves := self.reading.step_advances - before.step_advances):
            attempt.stride = max(attempt.stride, (attempt.step - before.step) // moves)
        elif attempt.step and not before.step and not attempt.number:
            attempt.stride = attempt.step // max(1, self.reading.step_advances - before.step_advances)
        if self.reading.position and self.reading.position != before.position:
            mark_position(attempt, self.reading.position, now)

    def _add_event(self, event: Event) -> None:
        process = (event.host, event.pid)
        self.driven.add(event)
        self.trainings.add(event, self.stepped, self._has_logged_loss)
        if event.event == "optimizer":
            self.progress.optimizer_stepped(event.step or 0)
        elif event.event == "skipped":  # the loop goes round, though its optimizer is not called
            self.progress.optimizer_stepped(0)
        elif event.event in ("loaded", "resumed") and event.reason != "finished":
            self.attempt.has_loaded = True
        elif event.event == "heartbeat":
            self.progress.heartbeat(event.step)
        elif event.event == "pause":
            self._pauses[process] = self._clock.now()
        elif event.event == "unpause":
            self._pauses.pop(process, None)
        elif event.event == "hello" and len(self.script_ends) < _FIRST_SCRIPTS:
            self.script_ends[process] = None
        elif event.event == "goodbye":
            self.progress.optimizer_steps = max(self.progress.optimizer_steps, event.step or 0)
            if process in self.script_ends:
                self.script_ends[process] = event.how
