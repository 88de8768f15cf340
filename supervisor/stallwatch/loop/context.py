"""What every state of one run shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING

from stallwatch.cluster.coordinator import Coordinator
from stallwatch.journal import locks, places
from stallwatch.loop.checkpointing import Checkpointing
from stallwatch.loop.claiming import claim_run, read_inputs
from stallwatch.loop.scheduler import Scheduler
from stallwatch.loop.signals import Signals
from stallwatch.loop.states import Ended
from stallwatch.model.job import Job
from stallwatch.model.policy import Policy
from stallwatch.model.run import GAVE_UP, Incident
from stallwatch.reporting.console import Console
from stallwatch.reporting.metrics import serve_metrics
from stallwatch.reporting.summary import sentence, summary_with_sickness
from stallwatch.system.calls import BackgroundCall
from stallwatch.system.clock import Clock
from stallwatch.system.errors import StallwatchError
from stallwatch.system.redaction import Redactor

if TYPE_CHECKING:
    from logging import Logger

    from stallwatch.reporting.notifications import Notifier

_NOTIFY_SECONDS = 15.0
_CONSOLE_SECONDS = 2.0


class Context:
    """The run's inputs, its journal, and its ways to tell people what happens."""

    def __init__(
        self, job: Job, policy: Policy, runtime: Coordinator, scheduler: Scheduler | None, clock: Clock
    ) -> None:
        """Raises StallwatchError for a URL that cannot work, or a state directory that cannot be had."""
        self.job, self.policy, self.runtime, self.scheduler, self.clock = job, policy, runtime, scheduler, clock
        self.console = Console(policy.log_format, job.report_command)
        self.redactor = Redactor(job.environment, job.command)
        for rule in policy.rules:
            self.redactor.learn(rule.env, rule.command)
        self._said: set[str] = set()
        self._notifier = self._make_notifier()
        self.sources, inputs = read_inputs(job, clock)
        try:
            self.journal = claim_run(job, policy.checkpoints, inputs, self.redactor, self.say, clock)
        except StallwatchError as error:
            raise StallwatchError(self.redactor.text(str(error))) from error
        self.run = self.journal.run
        self.run.mode = policy.mode
        self.signals = Signals(runtime.wake, clock)
        self.checkpointing = Checkpointing(job, policy, self.run, self.say_once, clock)
        places.register(job.state_dir)
        serve_metrics(policy.metrics, lambda: self.run, self.say)

    @property
    def enforcing(self) -> bool:
        return self.run.mode == "enforce"

    def job_is_running(self) -> bool:
        """Whether a relay holds the job's lock. With a hung disk that cannot be told, and the answer is yes."""
        look = BackgroundCall(partial(locks.is_held, self.job.state_dir / locks.JOB_LOCK), self.clock)
        return look.wait(locks.DISK_SECONDS) is not False

    def say(self, message: str) -> None:
        self.console.say(self.redactor.text(message))

    def say_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            self.say(message)

    def note_resume_caveat(self, caveat: str) -> None:
        """Say how the latest attempt differs from an unbroken training. The end of the run says it again."""
        self.run.attempts[-1].resume_caveats.append(self.redactor.text(caveat))
        self.say(sentence(f"{caveat}."))

    @cached_property
    def errors(self) -> "Logger":
        from stallwatch.journal.errors import open_error_log

        return open_error_log(self.job.state_dir, self.redactor.text, self.say)

    @contextmanager
    def log_exceptions(self, doing: str) -> Iterator[None]:
        """Log an exception and go on after the block: a bug of ours must cost the job nothing."""
        try:
            yield
        except Exception:
            self.errors.exception("Internal error while %s", doing)

    def announce(self, incident: Incident) -> None:
        self.journal.save()
        with self.log_exceptions("reporting an incident"):
            if incident.action == "stop":
                incident.drop_talk_of_restart()
            self.console.incident(incident, self.job.state_dir)
            retries = incident.outside and incident.repeats > 1 and incident.action == "restart"
            if self._notifier and not retries:  # an outage is one piece of news
                self._notifier.incident(self.run, incident)

    def requeue(self, avoid: tuple[str, ...] | None) -> None:
        """Have the job queued again, unless `avoid` is None. The scheduler answers by killing us, so flush first."""
        if self.scheduler and avoid is not None:
            self.journal.flush()
            self.console.close(1.0)
            if problem := self.scheduler.requeue(avoid):
                self.say_once(f"The requeue failed: {problem}.")
                self.console.close(1.0)

    def close(self, end: Ended) -> None:
        """Record and report how the run has ended."""
        run = self.run
        self.checkpointing.close(succeeded=end.outcome == "succeeded")
        run.outcome, run.exit_status, run.summary = end.outcome, end.exit_status, self.redactor.text(end.summary)
        run.summary = summary_with_sickness(run)
        run.ended, run.supervisor_pid = self.clock.unix_time(), None
        self.journal.save_live()
        self.journal.save()
        self.journal.flush()
        with self.log_exceptions("reporting the end"):
            # A job that failed before it trained has nothing to go on from, and a requeue goes on by itself.
            gave_up = end.exit_status == GAVE_UP or (end.outcome == "failed" and run.has_trained)
            go_on = run.continue_command if gave_up and end.requeue is None else ""
            self.console.ending(run, self.job.state_dir, self.redactor.text(go_on))
            if self._notifier:
                self._notifier.ending(run)
                self._notifier.close(_NOTIFY_SECONDS)
        self.console.close(_CONSOLE_SECONDS)
        self.requeue(end.requeue)

    def _make_notifier(self) -> "Notifier | None":
        if not self.policy.notify:
            return None
        from stallwatch.reporting.notifications import Notifier, check_urls

        check_urls(self.policy.notify)
        return Notifier(self.policy.notify, self.say)
