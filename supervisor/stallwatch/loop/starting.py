"""The states that lead to a running attempt: begin, take over, prepare, choose a checkpoint and start."""

import signal
from functools import partial

from stallwatch.journal import requests
from stallwatch.journal.locks import DISK_SECONDS
from stallwatch.loop import recovery, rescue, rollback
from stallwatch.loop.context import Context
from stallwatch.loop.job import attempt_variables, new_token, remedy_environment
from stallwatch.loop.states import Begin, Choosing, Ended, Prepare, Starting, TakeOver, Watching
from stallwatch.model.checkpoints import CheckpointChoice
from stallwatch.model.run import Attempt, Incident, Live
from stallwatch.reporting.summary import must_find, some_paths
from stallwatch.system.calls import BackgroundCall
from stallwatch.system.errors import StallwatchError


def begin(context: Context, _: Begin) -> Prepare | TakeOver | Watching:
    """Find out whether there is a job already: somebody else's, or that of a supervisor that was killed."""
    run = context.run
    if not context.job.attachment:
        return TakeOver(run.attempts[-1]) if run.attempts and run.attempts[-1].ended is None else Prepare()
    if context.job_is_running():
        raise StallwatchError(f"a job is still running under {context.job.state_dir}")
    context.journal.add_attempt(Attempt(run.attempt_count, context.clock.unix_time()))
    context.journal.save()
    return _watch(context, run.attempts[-1])


def take_over(context: Context, state: TakeOver) -> Watching | Prepare | Ended:
    """Watch a killed supervisor's job, or finish the stop that it had decided on."""
    attempt, incidents = state.attempt, context.run.incidents
    # A job that is told to end may save and exit with 0. A scheduler tells it so before it starts us again.
    was_told_to_end = context.run.live.state == "stopping" or context.scheduler is not None
    alive = bool(attempt.token) and context.runtime.rejoin(attempt.token)
    if not alive and context.job_is_running():
        raise StallwatchError(f"the job of {context.job.state_dir} is still running, on another host or container")
    watch = _watch(context, attempt).watch
    decided = bool(incidents) and incidents[-1].attempt == attempt.number and incidents[-1].action != "notify"
    if alive and not decided:
        context.say(f"Taking over attempt {attempt.number}, which is still running.")
        context.journal.save()
        return Watching(watch)
    attempt.ended_unwatched = True
    watch.poll(0.0)
    if not decided and not was_told_to_end and watch.update.exit_status == 0:
        context.say("The job had already succeeded. The same command now begins a new run.")
        return watch.end_run("succeeded", 0, "the job finished while no stallwatch was watching it")
    if context.enforcing and (survivors := watch.stop_job()):
        raise StallwatchError(f"{some_paths(survivors)} could not be ended, so a second copy was not started")
    watch.close_attempt()
    if (
        not decided
        or incidents[-1].number <= context.run.forgiven_incidents
        or context.job.continues == "unless-succeeded"
    ):
        return Prepare()
    last = incidents[-1]
    return recovery.end_after(last) if (last.decided or last.action) in ("stop", "finish") else Prepare()


def prepare(context: Context, _: Prepare) -> Choosing | Starting | Ended:
    """Before this supervisor's first start, list the checkpoints that were there and remove dead leftovers."""
    run = context.run
    BackgroundCall(partial(requests.withdraw, context.job.state_dir, requests.PAUSE), context.clock).wait(DISK_SECONDS)
    _assemble(context)
    if number := context.signals.shutdown:
        return _ended_by(number)
    if not run.attempts and (refusal := context.checkpointing.take_inventory(context.signals.told_to_end)):
        return Ended("failed", StallwatchError.exit_status, refusal)
    if context.enforcing and (cleaned := recovery.remove_leftovers(context).removed):
        run.cleaned_at_start = cleaned
        context.say(f"Removed what a dead job left behind: {some_paths(cleaned)}")
    return Choosing() if context.enforcing and (run.attempts or context.policy.checkpoints.adopt) else Starting()


def choose_checkpoint(context: Context, state: Choosing) -> Starting | Ended:
    """Choose the checkpoint to resume from and, unless the job is only observed, move incomplete ones aside."""
    response = state.response
    _assemble(context)
    choice, problem = None, rollback.reject_sick_checkpoints(context)
    if problem is None:
        choice, problem = context.checkpointing.choose(context.enforcing, context.signals.told_to_end)
    if choice and response:
        _note_choice(context, response.incident, choice)
        was_put_back = choice.checkpoint and response.findings.evidence.has_checkpoint is False
        if choice.moved or was_put_back:  # advice names paths, or says that there is no checkpoint
            from stallwatch.loop.assessment import diagnose_trigger

            trigger, evidence = response.findings.trigger, response.findings.evidence
            response.incident.advice = diagnose_trigger(context, response.watch, trigger, evidence, choice).advice
        context.announce(response.incident)
    elif choice:
        _announce_continuation(context, choice)
    if choice:
        return Starting(choice, response.decision.delay if response else 0.0)
    if number := context.signals.shutdown:
        if response:
            context.announce(response.incident)
        return _ended_by(number)
    why = problem or "it was told to end"
    if response:
        return recovery.give_up(context, response.incident, recovery.end_after(response.incident)._replace(summary=why))
    context.run.was_refused = True
    return Ended("interrupted", StallwatchError.exit_status, why)


def start(context: Context, state: Starting) -> Watching | Ended:
    """Wait out the backoff, record a new attempt, and start it."""
    run, checkpoint = context.run, state.choice.checkpoint if state.choice else None
    context.signals.sleep(state.delay)
    _assemble(context)  # a node may have left meanwhile
    if number := context.signals.shutdown:
        return _ended_by(number)
    if not context.enforcing:  # a node that is out of our hands starts as typed, and all must start from one step
        checkpoint = None
    context.checkpointing.begin_attempt(checkpoint)
    attempt = Attempt(
        run.attempt_count,
        context.clock.unix_time(),
        new_token(),
        resumed_from=checkpoint.path if checkpoint else None,
        resumed_step=checkpoint.step if checkpoint else None,
        resumed_saved_at=checkpoint.modified if checkpoint else None,
        environment=context.redactor.environment(remedy_environment(run, context.policy)),
        remedies=list(run.remedies),
        sickness=rollback.inherited_sickness(run.attempts[-1] if run.attempts else None, checkpoint),
    )
    variables = attempt_variables(context.job, attempt, run, context.policy)
    variables |= context.checkpointing.variables(checkpoint)
    context.journal.add_attempt(attempt)
    if checkpoint and checkpoint.holds == "weights" and context.checkpointing.is_given(checkpoint):
        context.note_resume_caveat(
            f"no optimizer state was found in {checkpoint.path}, so the optimizer may start anew"
        )
    run.live = Live(attempt.started, deadline_seconds=context.policy.stall.startup)
    context.journal.save_live()
    context.journal.save()
    context.journal.flush()  # a successor finds the job by the token
    context.console.close(0.2)  # our lines belong before the job's
    try:
        context.runtime.start(attempt.token, variables.get("STALLWATCH_CHECKPOINT"), variables)
    except StallwatchError:
        attempt.ended = context.clock.unix_time()
        raise
    return _watch(context, attempt)


def _assemble(context: Context) -> None:
    """Wait for all the nodes. If the runtime cannot control them, the run is only observed from here on."""
    if why := context.runtime.assemble(context.signals.told_to_end):
        context.run.mode = "observe"
        context.say_once(f"The job is only observed: {why}.")


def _watch(context: Context, attempt: Attempt) -> Watching:
    from stallwatch.loop import preload, watch  # noqa: F401

    _ = context.errors  # from here on, any module's logger writes there
    return Watching(watch.Watch(context, attempt))


def _announce_continuation(context: Context, choice: CheckpointChoice) -> None:
    run = context.run
    origin = f"from {choice.checkpoint.path}" if choice.checkpoint else "with no checkpoint"
    if choice.checkpoint and not context.checkpointing.is_given(choice.checkpoint):
        origin = f"where {must_find(choice.checkpoint.path)}"
    if run.attempts or choice.checkpoint:
        context.say(f"{'Continuing the run in' if run.attempts else 'Starting'} {context.job.state_dir}, {origin}.")
    for moved in choice.moved:
        context.say(f"Moved {moved.source} to {moved.destination}: {moved.reason}.")
    if run.incidents and run.incidents[-1].action in ("restart", "requeue") and not run.incidents[-1].resumed_from:
        _note_choice(context, run.incidents[-1], choice)


def _note_choice(context: Context, incident: Incident, choice: CheckpointChoice) -> None:
    incident.moved, incident.resumed_from = choice.moved, choice.checkpoint.path if choice.checkpoint else None
    incident.is_handed_over = choice.checkpoint is None or context.checkpointing.is_given(choice.checkpoint)
    rescue.revise_loss(incident, choice.checkpoint)


def _ended_by(number: int) -> Ended:
    return Ended("interrupted", 128 + number, f"ended by {signal.Signals(number).name}")
