"""Builds an incident from its evidence, for the loop and for the Slurm daemon."""

import re
from itertools import takewhile
from typing import NamedTuple

from stallwatch.judge.action import Decision, FailureFacts
from stallwatch.loop.monitor import Monitor
from stallwatch.loop.states import Trigger
from stallwatch.model.checkpoints import CheckpointChoice
from stallwatch.model.diagnosis import Diagnosis, Evidence
from stallwatch.model.frames import saves
from stallwatch.model.policy import Policy
from stallwatch.model.progress import Phase, ProgressState
from stallwatch.model.run import Incident
from stallwatch.reporting.text import printable

_TAIL_LINES, _TAIL_CHARACTERS = 20, 4000
_MAX_GROUPS = 24
_MAX_CULPRITS = 256


class IncidentBuilder(NamedTuple):
    """What was found out about one incident. It gives the facts to decide on, and then the record."""

    monitor: Monitor
    trigger: Trigger
    time: float
    evidence: Evidence  # redacted, as the trigger is
    diagnosis: Diagnosis
    choice: CheckpointChoice | None = None  # what a restart would find; None if that is not known

    def failure_facts(self, policy: Policy, can_restart: bool = True) -> FailureFacts:
        monitor, log, kind = self.monitor, self.monitor.log, self.trigger.kind
        checkpoint = self.choice.checkpoint if self.choice else None
        active = self.time - log.attempt.started - (monitor.verdict.deadline_seconds if kind == "stall" else 0)
        done = log.scripts.last_training if log.scripts.training_is_over() else None
        failed = log.scripts.failed
        return FailureFacts(
            kind="stall" if kind == "stall" else "warning" if kind == "warning" else "crash",
            diagnosis=self.diagnosis,
            time=self.time,
            phase=self._phase(),
            position=log.position,
            position_is_relative=log.reading.position is None and log.position is not None,
            position_is_in_steps=not (log.reading.resets or log.step_is_doubtful),
            stepped=log.stepped,
            ran_unseen=not log.stepped and (active > policy.stall.startup or self._has_saved()),
            work_done=(kind == "crash" and (self._work_done() or self._failed_after_final_save()))
            or (kind != "warning" and done is not None),
            stages=(done.name, failed.name if failed else log.scripts.last_name) if done else None,
            has_trained_since=log.scripts.has_trained_since_failure,
            exit_status=self.trigger.status,
            log=log.text,
            resumed=log.attempt.resumed_from is not None,
            missed_other_file=self._missed_other_file(),
            checkpoint_step=checkpoint.step if checkpoint else None,
            checkpoint_time=checkpoint.modified if checkpoint else None,
            has_earlier_checkpoint=bool(self.choice and self.choice.earlier),
            replay_seconds=max(monitor.judge.unsaved_seconds, self._replay_seconds()),
            can_restart=can_restart,
            open_wait=kind == "stall" and monitor.verdict.open_wait,
        )

    def build(self, number: int, decision: Decision) -> Incident:
        trigger, diagnosis, log = self.trigger, self.diagnosis, self.monitor.log
        checkpoint = self.choice.checkpoint if self.choice else None
        lines = [line for line in printable(self.evidence.log[-4 * _TAIL_CHARACTERS :]).splitlines() if line.strip()]
        hosts = {each.host for each in diagnosis.culprits} | {each.host for each in self.evidence.snapshots}
        is_of_another = trigger.kind == "crash" and log.scripts.has_trained_since_failure
        reading = ProgressState() if is_of_another else log.reading
        return Incident(
            number=number,
            time=self.time,
            attempt=log.attempt.number,
            kind="crash" if trigger.kind == "ending" else trigger.kind,
            cause=diagnosis.cause,
            summary=diagnosis.summary,
            action=decision.action,
            evidence="" if trigger.evidence == diagnosis.summary else trigger.evidence,
            reason=decision.reason,
            step=reading.step,
            total=reading.total,
            epoch=reading.epoch,
            step_name=reading.step_name,
            step_is_doubtful=log.step_is_doubtful,
            position=log.position,
            checkpoint_step=checkpoint.step if checkpoint else None,
            checkpoint_time=checkpoint.modified if checkpoint else None,
            phase=self._phase(),
            exit_status=trigger.status,
            quiet_seconds=round(self.monitor.verdict.quiet_seconds, 2) if trigger.kind == "stall" else 0.0,
            culprits=diagnosis.culprits[:_MAX_CULPRITS],
            advice=diagnosis.advice,
            groups=sorted(diagnosis.groups, key=lambda group: not group.culprit)[:_MAX_GROUPS],
            fingerprint=diagnosis.fingerprint,
            repeats=decision.repeats,
            deterministic=decision.deterministic,
            outside=diagnosis.outside,
            remedy=decision.remedy.name if decision.remedy else None,
            rule=decision.rule,
            after_training=decision.after_training and decision.action == "stop",
            after_stage=decision.after_stage,
            gpus=[gpu for snapshot in self.evidence.snapshots for gpu in snapshot.gpus][:_MAX_CULPRITS],
            gpu_count=sum(len(snapshot.gpus) for snapshot in self.evidence.snapshots),
            host_count=len(hosts - {None}),
            log_tail="\n".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:],
        )

    def would_replay_saved_steps(self) -> bool:
        """Whether the job has saved after the last of all its steps, but a restart would go on from before that."""
        log, checkpoint = self.monitor.log, self.choice.checkpoint if self.choice else None
        if log.steps_left != 0 or not (log.saved_since_step or log.trainings.has_saved_last_step):
            return False
        if checkpoint is None or checkpoint.step is None:
            return checkpoint is None or checkpoint.holds == "weights"
        return checkpoint.step < (log.position or 0)

    def _missed_other_file(self) -> bool:
        attempt = self.monitor.log.attempt
        missing = re.search(r"No such file or directory: '(?:[^']*/)?([^'/]+)/[^'/]+'", self.diagnosis.summary)
        return bool(attempt.has_loaded and missing and missing[1] not in (attempt.resumed_from or "").split("/"))

    def _has_saved(self) -> bool:
        checkpoint = self.choice.checkpoint if self.choice else None
        return checkpoint is not None and checkpoint.modified > self.monitor.log.attempt.started

    def _phase(self) -> Phase:
        """A job that has saved is past its start-up, though its output may go to a file."""
        phase = self.monitor.log.reading.phase
        return "training" if phase == "startup" and self._has_saved() else phase

    def _replay_seconds(self) -> float:
        """Estimate how long a restart would take to get back here, or 0 if that cannot be told."""
        reading, checkpoint = self.monitor.log.reading, self.choice.checkpoint if self.choice else None
        saved = 0 if checkpoint is None else checkpoint.step if checkpoint.step_is_exact else None
        if self.choice is None or saved is None or reading.position is None:
            return 0.0
        return (reading.position - saved) * (self.monitor.pace.step_seconds or reading.step_seconds or 0.0)

    def _work_done(self) -> bool:
        """Whether the scripts ran to their ends. A bar at N/N alone does not show that."""
        log, snapshots = self.monitor.log, self.evidence.snapshots
        exits = {(node.host, gone.pid): gone for node in snapshots for gone in node.departures}
        endings: dict[object, str | None] = {gone.rank: gone.how for gone in exits.values()}
        endings |= {rank.rank: rank.script_end for node in snapshots for rank in node.ranks}
        if not any(gone.declared for gone in exits.values()):
            # What was taken for the rank may be a script that ran after the trainer died, or may have gone unseen.
            host, pid = next(reversed(exits), ("", 0))
            earlier = takewhile(lambda each: each not in ((host, pid), ("", pid)), log.script_ends)
            endings |= {each: log.script_ends[each] for each in earlier}
        if not log.stepped or not endings or "error" in endings.values() or log.driven.failed:
            return False
        return set(endings.values()) == {"clean"} or (log.steps_left == 0 and endings.get(0) == "clean")

    def _failed_after_final_save(self) -> bool:
        """Whether a script raised after its last step and a save, as in an upload, and a restart would train again."""
        if self.diagnosis.cause not in ("network", "user-error", "unknown") or not self.would_replay_saved_steps():
            return False
        failures = [gone.failure for _, gone in self.evidence.rank_exits if gone.failure]
        return bool(failures) and not any(saves(each.frames) for each in failures)
