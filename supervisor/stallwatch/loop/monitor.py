"""Watches one attempt and judges it. The loop, `inspect` and the Slurm daemon all watch through this."""

from collections.abc import Callable, Collection

from stallwatch.diagnosis.scrubbing import scrub
from stallwatch.judge.stall import Judge, Notice, Observation, Verdict
from stallwatch.judge.warnings import Warnings
from stallwatch.loop.attempt_log import AttemptLog
from stallwatch.model.diagnosis import Evidence
from stallwatch.model.policy import Policy
from stallwatch.model.run import Attempt, Pace
from stallwatch.model.snapshot import Snapshot
from stallwatch.model.updates import Update
from stallwatch.progress.files import Kind
from stallwatch.system.calls import PeriodicCall
from stallwatch.system.clock import REAL_CLOCK, Clock
from stallwatch.system.redaction import Redactor

_XID_SECONDS = 60.0  # after a GPU has failed, the host may still count the steps that it had queued


class Monitor:
    """Call `poll` and `observe` in turn. It takes a Runtime's two methods; with no `sample`, it finds no stall."""

    def __init__(
        self,
        poll: Callable[[float], Update],
        sample: Callable[[], list[Snapshot]] | None,
        attempt: Attempt,
        policy: Policy,
        pace: Pace,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        self.log, self.pace = AttemptLog(attempt, policy.progress.patterns, clock), pace
        self.judge, self.warnings = Judge(policy.stall, pace), Warnings(policy.stall)
        self.update, self.verdict = Update(), Verdict("starting", 0.0, policy.stall.startup)  # the latest of each
        self.sampling = PeriodicCall(sample, clock) if sample else None
        self.sample: list[Snapshot] | None = None  # the one that came in for the latest verdict
        self._poll, self._clock, self._timeout = poll, clock, 0.0

    def poll(self, timeout: float) -> None:
        """Wait for the job's next update, and add it to the log."""
        self.update, self._timeout = self._poll(timeout), timeout
        self.log.add(self.update)
        self.warnings.add(self.update.events, self._clock.now())

    def catch_up(self) -> None:
        """Read what the job had written before it was watched."""
        self.poll(0.0)
        self.poll(0.0)  # with nothing new, an unfinished line is read too

    def observe(self, held: bool = False, changed_files: Collection[Kind] = (), rescuable: bool = False) -> Verdict:
        """Judge what has been seen, and begin a sample if the judge wants one. `held` stops the judge's clock."""
        log, update = self.log, self.update
        if changed_files:
            log.progress.files_changed(changed_files)
            log.refresh()
        self.sample = self.sampling.collect() if self.sampling else None
        self.verdict = verdict = self.judge.observe(
            Observation(
                now=self._clock.now(),
                reading=log.reading,
                stepped=log.stepped,
                saves=log.progress.saves,
                output_bytes=update.output_bytes,
                generation=update.generation,
                held=held or log.paused or update.blocked,
                sample=self.sample,
                meant_to_wait=self._timeout,
                rescuable=rescuable,
            )
        )
        if not (verdict.stall or held):
            verdict.notice = self._warning(verdict.notice)
        if self.sampling and verdict.sample_every:
            self.sampling.begin_every(verdict.sample_every, longest=3 * verdict.sample_every)
        return verdict

    def _warning(self, notice: Notice | None) -> Notice | None:
        now, health = self._clock.now(), self.log.health
        if notice is None or notice.cause == "slowdown":
            notice = self.warnings.of_slowdown(notice, now)
        return notice or self.warnings.of_sickness(health.sickness if health.is_confirmed else None, now)

    def evidence(self, snapshots: list[Snapshot], redactor: Redactor) -> Evidence:
        """Join a capture with what the attempt has shown, and redact it."""
        log = self.log
        # The hook's own reports are spaced out, so the last few steps may be missing from them.
        counts = [rank.optimizer_steps for snapshot in snapshots for rank in snapshot.ranks]
        log.progress.optimizer_steps = max([log.progress.optimizer_steps, *counts])
        for node in snapshots:
            last_worked = node.time - self.verdict.quiet_seconds - _XID_SECONDS
            for gpu in node.gpus:
                gpu.outlived_xids = [xid for xid, raised in gpu.xid_times.items() if raised < last_worked]
        busy = list(self.verdict.busy_processes)
        return scrub(Evidence(snapshots, log.text, log.reading, busy_processes=busy), redactor)
