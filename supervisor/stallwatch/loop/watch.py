"""The loop's watch over one attempt: a monitor, joined to the journal, the checkpoints and people's requests."""

import os
from functools import partial

from stallwatch.journal import requests
from stallwatch.judge.gpu import learn_watts
from stallwatch.judge.pace import LONG_DEADLINE
from stallwatch.loop.context import Context
from stallwatch.loop.monitor import Monitor
from stallwatch.loop.states import Ended, Trigger
from stallwatch.model.run import Attempt, Live, Outcome
from stallwatch.system.calls import BackgroundCall, PeriodicCall
from stallwatch.system.durations import format_duration

_TICK_SECONDS = 0.5
_CALM_TICK_SECONDS = 3.0  # waking up is most of what a healthy job costs
_ALERT_TICK_SECONDS = 0.2
_RESUME_TICK_SECONDS = 0.03  # a job that ignores its checkpoint must be stopped before it saves
_REQUEST_SECONDS = 0.05
_LIVE_SECONDS = 2.0
_CALM_LIVE_SECONDS = 10.0  # replacing a file costs more than the rest of a tick
_JOURNAL_SECONDS = 60.0
_SIGNAL_SETTLES_SECONDS = 1.0
_NO_SIGNAL_SECONDS = 120.0
_REST_SECONDS = 15.0  # between two changes of checkpoint files, as scans a few seconds apart find them
_SILENT_WAIT_SECONDS = 8.0


class Watch(Monitor):
    """One attempt under supervision, from its start until `close_attempt`."""

    def __init__(self, context: Context, attempt: Attempt) -> None:
        runtime, clock = context.runtime, context.clock
        super().__init__(runtime.poll, runtime.sample, attempt, context.policy, context.run.pace, clock)
        self.attached = not attempt.token  # somebody else started it
        self.paused = False  # by a person
        self._context = context
        self._requests = PeriodicCall(partial(requests.collect, context.job.state_dir), clock)
        self._capture_wanted = self._loss_reported = False
        self._stderr_channel = 0 if os.path.sameopenfile(1, 2) else 1
        self._began = self._saved_at = clock.now()
        self._published_at = self._written_at = self._writing_since = float("-inf")
        self._signal_seen_at: float | None = None

    def poll(self, timeout: float) -> None:
        context, before = self._context, self.update
        with context.log_exceptions("reading the job"):
            super().poll(timeout)
            for output in self.update.output:
                if output.data and output.channel == self._stderr_channel and not self.attached:
                    context.console.mid_line = not output.data.endswith(b"\n")
            for notice in self.update.notices:
                context.say_once(notice)
            if context.checkpointing.learn(self.update):
                context.journal.save()
            return
        if self.update is before:  # the runtime failed, perhaps without waiting
            self._clock.sleep(timeout)

    def tick_seconds(self) -> float:
        verdict = self.verdict
        if self._context.checkpointing.resume_check:
            return _RESUME_TICK_SECONDS
        if verdict.sample_every or verdict.deadline_seconds < 10:
            return _ALERT_TICK_SECONDS
        settled = self._clock.now() - self._began > 10 and verdict.deadline_seconds >= LONG_DEADLINE
        return _CALM_TICK_SECONDS if settled and verdict.state == "advancing" else _TICK_SECONDS

    def find_trigger(self) -> Trigger | None:
        """Judge the latest update, and return what calls for an incident, if anything does."""
        context, log = self._context, self.log
        if self.update.lost and not self.paused and not self._loss_reported:
            self._loss_reported = True
            return Trigger("stall", self.update.lost, "dead-rank")
        with context.log_exceptions("checking the resume"):
            self._read_requests()
            if (check := context.checkpointing.resume_check) and not self.paused:
                text = log.text if log.reading.position else ""
                if evidence := check.observe(log.reading, log.progress.optimizer_steps, text, self._clock.now()):
                    return Trigger("stall", evidence, "resume-ignored")
                if check.caveat:
                    context.note_resume_caveat(check.caveat)
        with context.log_exceptions("judging the job"):
            quiet = self.verdict.quiet_seconds >= min(1.0, self.verdict.deadline_seconds / 4)
            scan_every = min(1.0, self.verdict.deadline_seconds / 5) if quiet else 3.0
            changed = context.checkpointing.changed_files(scan_every)
            if "checkpoint" in changed:
                self._note_write()
            verdict = self.observe(self.paused, changed, context.runtime.rescuable().ready)
            with context.log_exceptions("reporting progress"):  # the judge gives a stall only once
                self._report_progress()
            if verdict.stall:
                return Trigger("stall", verdict.stall)
            if verdict.notice:
                return Trigger("warning", verdict.notice.sentence, verdict.notice.cause)
        wanted, self._capture_wanted = self._capture_wanted, False
        return Trigger("request") if wanted else None

    def has_moved_on(self) -> bool:
        """Whether a verdict has been overtaken. A capture takes seconds, and the kill must rest on the present."""
        self.poll(0.0)
        paused = BackgroundCall((self._context.job.state_dir / requests.PAUSE).exists, self._clock).wait(1.0)
        held = bool(paused) or self.log.paused or self.update.blocked
        advanced = self.judge.is_overtaken(self.log.reading)
        return not self.update.lost and (held or advanced or self.update.ended)

    def rearm(self) -> None:
        """Let a stall that led to no incident be found again."""
        self.judge.withdraw_verdict()
        self._loss_reported = False

    def publish(self, state: str) -> None:
        """Update what `status` shows."""
        context, reading, now = self._context, self.log.reading, self._clock.now()
        changed = state != context.run.live.state
        is_doubtful = reading.step_is_doubtful or self.log.has_later_trainer
        context.run.live = Live(
            updated=self._clock.unix_time(),
            step=None if is_doubtful else reading.step,
            total=None if is_doubtful else reading.total,
            phase=reading.phase,
            state=state,
            quiet_seconds=round(self.verdict.quiet_seconds, 1),
            deadline_seconds=self.verdict.limit_seconds or self.verdict.deadline_seconds,
            signal=reading.signal,
            chain=context.redactor.text(self.verdict.chain) if self.verdict.chain else "",
            step_name="" if is_doubtful else reading.step_name,
        )
        is_calm = self.tick_seconds() == _CALM_TICK_SECONDS
        if changed or now - self._published_at >= (_CALM_LIVE_SECONDS if is_calm else _LIVE_SECONDS):
            self._published_at = now
            context.journal.save_live()
        if now - self._saved_at >= _JOURNAL_SECONDS:
            self._saved_at = now
            context.journal.save()

    def stop_job(self, at_once: bool = False) -> list[str]:
        """End the job, letting a save finish within `restart.shutdown` in all. Names the processes that survive."""
        context, limits = self._context, self._context.policy.restart
        self.publish("stopping")
        began = self._clock.now()
        patience = min(limits.grace, limits.shutdown) if self._saves_for_ever() else limits.shutdown
        saving = partial(context.checkpointing.saving, until=began + patience)
        while not at_once and saving():
            if self._clock.now() - began >= _SILENT_WAIT_SECONDS:
                context.say_once(f"A checkpoint is still being written; waiting up to {format_duration(patience)}.")
            self._clock.sleep(0.1)
        survivors = context.runtime.stop(0.0 if at_once else limits.grace, saving)
        context.signals.keep_shutdowns(context.runtime.pass_on)  # a dying shell's `kill 0` reaches us too
        self.poll(0.0)  # a job may save, and say where, as it ends
        return survivors

    def close_attempt(self) -> int:
        """Record the attempt's end and release it. Returns how many processes it leaves running."""
        self.publish("stopping")
        if self.log.trainings.last_save:
            self._context.run.saves.follows_training = self.log.last_save_is_of_later_training
        self.log.attempt.ended, self.log.attempt.exit_status = self._clock.unix_time(), self.update.exit_status
        left = self._context.runtime.release()
        self._context.journal.save()
        return left

    def end_run(self, outcome: Outcome, exit_status: int, summary: str) -> Ended:
        """Close the attempt, and end the run with it."""
        self.close_attempt()
        return Ended(outcome, exit_status, summary)

    def score_remedy(self, worked: bool) -> None:
        """Record whether the remedy that this attempt tried has helped."""
        for incident in self._context.run.incidents:
            if incident.remedy and incident.attempt == self.log.attempt.number - 1:
                incident.remedy_worked = worked

    def _note_write(self) -> None:
        now = self._clock.now()
        if now - self._written_at > _REST_SECONDS:
            self._writing_since = now
        self._written_at = now

    def _saves_for_ever(self) -> bool:
        """Whether a bystander has saved without a rest through most of the stall, so that no wait would see it end."""
        return 0 < self.judge.seconds_of_false_signs / 2 <= self._written_at - self._writing_since

    def _read_requests(self) -> None:
        self._requests.begin_every(0.9)
        patience = _REQUEST_SECONDS if self.tick_seconds() == _CALM_TICK_SECONDS else 0.0  # the next tick is far off
        paused, capture = self._requests.collect(patience) or (self.paused, False)
        if paused != self.paused:
            self._context.say("Supervision is paused." if paused else "Supervision is resumed.")
        self.paused = paused
        self._capture_wanted |= capture

    def _report_progress(self) -> None:
        if self.sampling and self.sampling.problem:
            self._context.say_once(f"Cannot sample the job ({self.sampling.problem}); it is left alone.", "sampling")
        self.pace.sees_optimizer |= self.log.progress.optimizer_steps > 0
        if self.update.gpus and self.verdict.state == "advancing":
            self.pace.training_watts = learn_watts(self.pace.training_watts, self.update.gpus)
        self._name_signal()
        self.publish("suspended" if self.update.blocked and not self.paused else self.verdict.state)

    def _name_signal(self) -> None:
        """Say which sign of progress is followed, or that none was found."""
        now, signal = self._clock.now(), self.log.reading.signal
        if signal and self.log.stepped:
            # The hook's events arrive first; wait, and prefer the log's counter.
            self._signal_seen_at = self._signal_seen_at or now
            if now - self._signal_seen_at >= _SIGNAL_SETTLES_SECONDS:
                self._context.say_once(f"Following {signal}.", "signal")
        elif not signal and not self._context.run.attempts[0].first_step_at:
            timeout = min(_NO_SIGNAL_SECONDS, self._context.policy.stall.startup / 2)
            if now - self._began >= timeout:
                self._context.say_once(
                    f"No training step was seen in {format_duration(timeout)}. Until one is, the job is stopped only "
                    "if it is frozen for stall.startup, or on proof. To name a signal, set progress.patterns."
                )
