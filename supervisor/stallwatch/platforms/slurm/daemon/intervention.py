"""What becomes of a stalled job that nobody wrapped. All of this runs as the job's owner."""

import contextlib
import os
import socket
import stat
import time

from msgspec.structs import replace

from stallwatch.journal.places import identity_of, state_home
from stallwatch.journal.store import load_run
from stallwatch.journal.writer import Journal
from stallwatch.judge.action import Decision, decide
from stallwatch.judge.hosts import host_at_fault, should_leave
from stallwatch.loop.incidents import IncidentBuilder
from stallwatch.model.diagnosis import Diagnosis
from stallwatch.model.policy import Policy
from stallwatch.model.run import FORMAT_VERSION, Attempt, Live, Run
from stallwatch.platforms.slurm import requeue
from stallwatch.platforms.slurm.commands import SlurmError, host_names, slurm
from stallwatch.platforms.slurm.daemon.messages import ExamRequest, ExamResult, SiteDecision
from stallwatch.platforms.slurm.jobs import describe
from stallwatch.reporting.capture import capture_files
from stallwatch.reporting.console import Console
from stallwatch.reporting.notifications import Notifier
from stallwatch.system import procfs
from stallwatch.system.errors import StallwatchError
from stallwatch.system.logs import streams_of

# A job that does not end at SIGTERM is pending a few seconds after Slurm's default KillWait of 30 s.
_PAUSES_UNTIL_PENDING = (2, 2, 4, 8, 19, 10, 20)


class Intervention:
    """Decides on one stall, and carries out the daemon's order."""

    def __init__(self, exam: ExamRequest, policy: Policy, variables: dict[str, str], findings: IncidentBuilder) -> None:
        self._job, self._script, self._policy, self._evidence = exam.job, exam.script, policy, findings.evidence
        self._appends = variables.get("SLURM_OPEN_MODE", "")[:1] == "a"
        os.environ["XDG_STATE_HOME"] = variables.get("XDG_STATE_HOME", "")
        # Ids come round again, and clusters may share a home: another job's stalls must not count against this one.
        place = identity_of([variables.get("SLURM_CLUSTER_NAME", "")], os.getcwd())
        self._state_dir = state_home() / f"slurm{exam.job.id}-daemon-{place}"
        self._started = procfs.start_time(exam.script)
        ranks = [rank for node in self._evidence.snapshots for rank in node.ranks]
        command = ranks[0].command if ranks else ["sbatch"]
        self._fresh = Run(FORMAT_VERSION, command, os.getcwd(), socket.gethostname(), self._started)
        history, diagnosis = self._history(), findings.diagnosis
        decision = decide(findings.failure_facts(policy), history, policy)
        self._bad_node = self._find_bad_node(diagnosis, decision, history)
        if self._bad_node and decision.deterministic and decision.repeats < policy.restart.same_step:
            decision = Decision("requeue", f"{self._bad_node} is at fault", decision.repeats)
        if not self._evidence.reading.position and diagnosis.cause == "unknown":  # nobody has turned its buffering off
            decision = Decision("notify", "no step was ever read from its log, which may only be buffered")
        if policy.mode == "observe":
            decision = Decision("notify", "its owner's policy says to observe")
        # A requeue has no remedy and no backoff.
        self._incident = findings.build(history.incident_count + 1, replace(decision, remedy=None, delay=0.0))

    def result(self) -> ExamResult:
        """Return what the daemon is told. The owner's log is not for the site's records."""
        return ExamResult("stalled", "", replace(self._incident, log_tail=""), self._bad_node, self._fresh.command)

    def carry_out(self, order: SiteDecision) -> str:
        """Carry out the order, and return what fell short. Raises StallwatchError if nothing was done."""
        if order.action == "observe":
            return ""
        job, incident = describe(self._job.id), self._incident
        if (job.state, job.restarts) != ("RUNNING", self._job.restarts):  # a requeue would undo an scancel
            raise StallwatchError("it has ended or been suspended meanwhile")
        avoid = [self._bad_node] if self._bad_node and order.action == "requeue" else []
        avoid = [] if avoid and requeue.why_not(job, avoid) else avoid
        incident.action = "stop" if order.action == "cancel" else order.action
        incident.reason = order.reason + "".join(f"; {node} is left out" for node in avoid)
        self._report()
        if order.action == "cancel":
            slurm("scancel", job.name)
        elif order.action == "requeue":
            if not self._appends:
                requeue.keep_logs(streams_of([self._script]), job.restarts)
            requeue.requeue(job.name, avoid)
            return self._skip_the_wait()
        return ""

    def _history(self) -> Run:
        with contextlib.suppress(StallwatchError):
            stored = load_run(self._state_dir)
            if stored and stored.outcome in ("running", "interrupted"):
                return stored
        return self._fresh

    def _find_bad_node(self, diagnosis: Diagnosis, decision: Decision, history: Run) -> str | None:
        count = len(host_names(self._job.nodes))
        host = host_at_fault(diagnosis.cause, diagnosis.culprits, count)
        broken = diagnosis.cause == "gpu-fault" or any(
            node.silent_ranks is not None for node in self._evidence.snapshots
        )
        if host and not broken:
            broken = should_leave(host, diagnosis, decision, history, self._policy.restart, count, time.time())
        return host if broken else None

    def _report(self) -> None:
        """Report the incident in the job's log, the owner's state directory and URLs. A failure here stops nothing."""
        for stream in reversed(streams_of([self._script])):  # stdout is the one that people read
            with contextlib.suppress(OSError):
                if stat.S_ISREG(os.stat(stream).st_mode):
                    os.dup2(os.open(stream, os.O_WRONLY | os.O_APPEND), 2)
        console = Console(self._policy.log_format)
        console.mid_line = True
        run = self._fresh
        with contextlib.suppress(StallwatchError):
            journal = Journal(self._state_dir, self._fresh, console.say)
            self._record(journal)
            run = journal.run
        console.incident(self._incident, self._state_dir)
        if self._incident.action != "notify":
            console.say(f"The stacks are in `stallwatch report {self._state_dir}`.")
        console.close(5.0)
        with contextlib.suppress(StallwatchError):
            notifier = Notifier(self._policy.notify, console.say)
            notifier.incident(run, self._incident)
            notifier.close(15.0)

    def _record(self, journal: Journal) -> None:
        run, incident = journal.run, self._incident
        if not run.attempts or run.attempts[-1].number != incident.attempt:
            journal.add_attempt(Attempt(incident.attempt, self._started))
        run.attempts[-1].ended = run.ended = time.time()
        run.outcome = "gave-up" if incident.action == "stop" else "interrupted"
        run.summary = "the node's daemon ended the job, and records no later start that does not stall"
        if incident.action == "notify":
            run.summary = f"only this record ends here: job {self._job.name} was left running, and keeps its nodes"
        step, total = incident.stated_step, incident.stated_total
        run.live = Live(time.time(), step, total, incident.phase, step_name=incident.step_name)
        run.restarts += [incident.time] * (incident.action == "requeue")
        journal.add_incident(incident, capture_files(self._evidence))
        journal.save()
        journal.flush()

    def _skip_the_wait(self) -> str:
        """Lift Slurm's two-minute hold on a requeued job. Slurm overwrites a start time until the job is pending."""
        for pause in _PAUSES_UNTIL_PENDING:
            time.sleep(pause)
            with contextlib.suppress(SlurmError):
                if describe(self._job.id).state == "PENDING":
                    # A node refuses a start that is dated within the second in which it ended the job.
                    slurm("scontrol", "update", f"JobId={self._job.name}", "StartTime=now+1")
                    return ""
        return "it was slow to end, so it waits as long as any requeued job"
