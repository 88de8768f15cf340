"""Decides whether a start continues the state directory's run or begins a new one, and claims that run."""

import os
import shlex
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from stallwatch.journal import locks, places
from stallwatch.journal.store import JOURNAL
from stallwatch.journal.writer import EARLIER_RUNS, Journal
from stallwatch.loop.inputs import changed_inputs, digest_inputs
from stallwatch.loop.sources import Source, find_sources
from stallwatch.model.job import Job
from stallwatch.model.policy import Checkpoints
from stallwatch.model.run import FORMAT_VERSION, Run
from stallwatch.node.relay_link import running_job
from stallwatch.system.calls import BackgroundCall
from stallwatch.system.clock import Clock
from stallwatch.system.errors import StallwatchError
from stallwatch.system.redaction import Redactor
from stallwatch.system.text import abridge

_READ_SECONDS = 20.0


def read_inputs(job: Job, clock: Clock) -> tuple[list[Source], dict[str, str] | None]:
    """Return the job's shell scripts, and the digests of its inputs if they can be read in time."""

    def read() -> tuple[list[Source], dict[str, str]]:
        sources = find_sources(job.command, job.cwd, job.environment)
        return [each for each in sources if each.kind == "shell"], digest_inputs(job, sources)

    return BackgroundCall(read, clock).wait(_READ_SECONDS) or ([], None)


def claim_run(
    job: Job,
    settings: Checkpoints,
    inputs: dict[str, str] | None,
    redactor: Redactor,
    say: Callable[[str], None],
    clock: Clock,
) -> Journal:
    """Open the journal, and mark its run, new or continued, as supervised by this process."""
    command = (job.attachment or job).command
    started = job.attachment.started if job.attachment else clock.unix_time()
    shown, host = redactor.arguments(command), socket.gethostname()
    identity = places.identity_of(command, job.cwd)
    fresh = Run(FORMAT_VERSION, shown, job.cwd, host, started, identity, inputs=inputs)
    journal = Journal(job.state_dir, fresh, say, clock, partial(_continues, job, identity, inputs))
    run = journal.run
    if run is not fresh and job.continues == "always":
        if changed := changed_inputs(run, inputs or run.inputs or {}):
            say(f"Going on as --continue asks, although {abridge(changed)} changed.")
        if job.state_dir.parent.name == EARLIER_RUNS and not (job.state_dir / locks.JOB_LOCK).exists():
            _disown_later_saves(run, job.state_dir, settings)
        run.inputs, run.restarts, run.forgiven_incidents = inputs, [], run.incident_count
    elif journal.archived and job.continue_command:
        _explain_new_run(job, inputs, *journal.archived, say)
    elif job.continues == "always":
        say("There is no earlier run of this command to continue, so it starts as typed.")
    run.command, run.cwd, run.host, run.identity = shown, job.cwd, host, identity
    run.name = job.name or run.name
    run.continue_command = continue_command(
        replace(job, command=shown, continue_command=redactor.arguments(job.continue_command))
    )
    run.lineage = places.lineage_of(command, job.cwd)
    run.outcome, run.ended, run.exit_status, run.summary = "running", None, None, ""
    run.supervisor_pid, run.was_refused = os.getpid(), False
    return journal


def continue_command(job: Job, state_dir: Path | None = None) -> str:
    """Return the command that goes on with the run in `state_dir`, by default the job's own, or "" if none does."""
    if not job.continue_command:
        return ""
    state_dir = state_dir or (None if job.has_default_state_dir else job.state_dir)
    place = ["--state-dir", str(state_dir)] if state_dir else []
    return shlex.join([*job.continue_command, *place, "--", *job.command])


def _continues(job: Job, identity: str, inputs: dict[str, str] | None, stored: Run | None) -> bool:
    """Whether to go on with the stored run. Raises StallwatchError if any start would be a second copy."""
    if job.in_own_pod:
        return stored is not None and stored.is_open
    token = stored.attempts[-1].token if stored and stored.attempts else None
    if (found := running_job(job.state_dir)) and found.token != token:
        raise StallwatchError(
            f"a job that was started under {job.state_dir} is still running (pid {found.pid}), but its record there "
            "is gone; a second copy was not started. End that job, or give this one its own --state-dir"
        )
    if stored is None:
        return False
    alive = locks.is_held(job.state_dir / locks.JOB_LOCK)
    if alive and stored.identity != identity:
        raise StallwatchError(
            f"another command's job is still running under {job.state_dir}; run that command to take it over, "
            "or give this one its own --state-dir"
        )
    changed = _changes(job, stored, inputs)
    if alive and changed:
        raise StallwatchError(
            f"this command's job is still running, and {changed}; to run a second job, give it a --state-dir. "
            f"To take the first over: {continue_command(job)}"
        )
    requeued = job.continues == "unless-succeeded" and stored.outcome != "succeeded"
    return job.continues == "always" or requeued or (stored.is_open and not changed)


def _changes(job: Job, stored: Run, inputs: dict[str, str] | None) -> str:
    """Say why the stored run may be another experiment, or return "" if there is no reason to think so."""
    if job.continues != "if-unchanged":
        return ""
    if inputs is None:
        return "the command's files could not be read in time"
    changed = changed_inputs(stored, inputs)
    return f"{abridge(changed)} changed since it began" if changed else ""


def _explain_new_run(
    job: Job, inputs: dict[str, str] | None, earlier: Run, folder: Path, say: Callable[[str], None]
) -> None:
    if earlier.outcome == "succeeded" or not earlier.has_trained:
        return
    why = f"was interrupted, but {_changes(job, earlier, inputs)}" if earlier.is_open else "has ended"
    is_same = earlier.identity == places.identity_of(job.command, job.cwd)
    say(
        f"The last run {'of this command' if is_same else f'in {job.state_dir}'} {why}, so this one starts as typed.\n"
        f"To go on from that run instead, end this one and run: {continue_command(job, folder)}"
    )


def _disown_later_saves(run: Run, state_dir: Path, settings: Checkpoints) -> None:
    """Mark what was saved since the run made way for another, which writes to the same paths, as not its own."""
    from stallwatch.checkpoints.ownership import inventory

    made_way = (state_dir / JOURNAL).stat().st_ctime
    found = inventory(run.checkpoint_dirs, settings).modified
    run.earlier_checkpoints |= {path: modified for path, modified in found.items() if modified > made_way}
