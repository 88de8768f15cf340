"""When the loop saves a job's state from its surviving ranks, and what an incident says of that."""

import signal
from typing import TYPE_CHECKING

from stallwatch.cluster.messages import RescuePhase
from stallwatch.loop.context import Context
from stallwatch.loop.rescue_round import RescueRound
from stallwatch.loop.states import Rescuing, Stopping
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice
from stallwatch.model.rescue import Rescue
from stallwatch.model.run import Incident
from stallwatch.reporting.summary import sentence
from stallwatch.system.calls import BackgroundCall
from stallwatch.system.durations import format_duration

if TYPE_CHECKING:
    from stallwatch.loop.watch import Watch

_STORAGE_SECONDS = 30.0
_NOT_FINITE = "the loss is not finite"
_DOUBTS = {
    "nan-loss": "the loss or the gradients have diverged",
    "gpu-fault": "a GPU has failed, so its memory cannot be trusted",
    "resume-ignored": "the job did not resume, so its state is older than its checkpoint",
}


def before_stop(context: Context, state: Rescuing) -> Stopping:
    """Rescue a job that is about to be stopped, unless its state is in doubt, and work out what the stop costs."""
    response = state.response
    watch, findings, decision, incident = response
    with context.log_exceptions("rescuing the job"):
        choice = findings.choice
        if incident.action == "finish":
            incident.steps_lost = 0
            return Stopping(response)
        if doubt := "the job is to go back a checkpoint" if decision.rollback else _DOUBTS.get(incident.cause):
            if _refuse(context, watch, doubt):
                choice = _preview(context)
                response = response._replace(findings=findings._replace(choice=choice))
                _expect(incident, choice.checkpoint if choice else None)
        else:
            try_rescue(context, watch, final=True, quiet=True)
        choice = account(context, watch, incident, choice)
        if incident.rescued:  # the advice may speak of a restart from step 0
            from stallwatch.loop.assessment import diagnose_trigger

            incident.advice = diagnose_trigger(context, watch, findings.trigger, findings.evidence, choice).advice
    return Stopping(response)


def before_signal(context: Context, watch: "Watch", number: int) -> None:
    """Rescue before a SIGTERM is passed on, since a launcher kills its ranks soon after. A job's handler goes first."""
    with context.log_exceptions("rescuing the job"):
        if number == signal.SIGTERM and not watch.attached and context.runtime.rescuable().ready:
            try_rescue(context, watch, final=True, polite=True)


def before_kill(context: Context, watch: "Watch") -> None:
    """Rescue a job that was told to end, and has used up its time."""
    with context.log_exceptions("rescuing the job"):
        try_rescue(context, watch, final=True)


def on_request(context: Context, watch: "Watch") -> None:
    """Rescue if a rank that has raised an exception, or has had a SIGTERM, waits for that."""
    with context.log_exceptions("rescuing the job"):
        rescuable = context.runtime.rescuable()
        if rescuable.obstacle:
            context.say_once(f"The job's state cannot be rescued before a stop: {rescuable.obstacle}.")
        if rescuable.warning:
            context.say_once(rescuable.warning)
        if rescuable.asks:
            try_rescue(context, watch, final=False)


def try_rescue(context: Context, watch: "Watch", final: bool, polite: bool = False, quiet: bool = False) -> None:
    """Carry out one rescue, if the job has ranks that offer it, and note the result in the attempt's record."""
    attempt = watch.log.attempt
    if not (context.enforcing and context.policy.checkpoints.rescue and context.runtime.rescuable().known):
        return
    worked_until, earlier = attempt.last_progress_at or 0.0, attempt.rescue
    sickness = watch.log.health.suspicion
    doubt = _NOT_FINITE if watch.log.reading.nan_streak else sickness.summary if sickness else ""
    result = RescueRound(context, watch, final, polite).run(doubt)
    # One stop can bring several rescues. That a later one finds the ranks gone, or the step saved, is no news.
    if not result.saved and (polite or (earlier and abs(earlier.mark - result.mark) <= 1)):
        return
    result.note, result.worked_until = context.redactor.text(result.note), worked_until
    attempt.rescue = result
    context.journal.save()
    if not quiet:
        took = f"Rescued in {format_duration(result.seconds)}" if result.saved else "Not rescued"
        context.say(sentence(f"{took}: {result.note}."))


def account(
    context: Context, watch: "Watch", incident: Incident, choice: CheckpointChoice | None
) -> CheckpointChoice | None:
    """Add to an incident what was rescued and what is lost. Returns `choice`, brought up to date."""
    attempt, found = watch.log.attempt, choice.checkpoint if choice else None
    rescue = attempt.rescue or Rescue(context.runtime.rescuable().obstacle)
    incident.rescued, incident.rescue_note = rescue.saved, rescue.note
    if not rescue.saved:
        reached, step = rescue.reached or watch.log.reading.position, _step_of(found)
        is_countable = not (incident.after_training or watch.log.scripts.has_trained_since_failure)
        is_countable &= bool(rescue.reached) or not incident.step_is_doubtful
        if choice and reached is not None and step is not None and is_countable:
            incident.has_uncounted_loss = watch.log.reading.resets and not rescue.reached
            incident.steps_lost = None if incident.has_uncounted_loss else max(0, reached - step)
            incident.loss_is_from_log = not rescue.reached
        return choice
    incident.steps_lost = 0
    # The next incident is compared with this: a hang that returns at the rescued step must not look like progress.
    now = _preview(context) or CheckpointChoice()
    _expect(incident, now.checkpoint)
    periodic = now.earlier if found == now.checkpoint else found
    is_of_attempt = periodic is not None and periodic.modified > attempt.started
    since = periodic.modified if periodic and is_of_attempt else attempt.first_step_at or attempt.started
    incident.seconds_saved = round(max(0.0, rescue.worked_until - since), 2)
    step, before = _step_of(now.checkpoint), _step_of(periodic)
    incident.steps_saved = None if step is None or before is None else max(0, step - before)
    return now


def revise_loss(incident: Incident, chosen: Checkpoint | None) -> None:
    """Count again, where the restart is from an earlier checkpoint than the incident expected."""
    step, expected = _step_of(chosen), incident.checkpoint_step
    lost = incident.steps_lost
    if (
        (lost is not None or incident.has_uncounted_loss)
        and step is not None
        and expected is not None
        and step < expected
    ):
        incident.steps_lost, incident.checkpoint_step = None if lost is None else lost + expected - step, step
        incident.seconds_saved, incident.steps_saved = 0.0, 0


def _refuse(context: Context, watch: "Watch", doubt: str) -> bool:
    """Note why there is no rescue. One that a failing rank has asked for is withdrawn; return whether one was."""
    attempt = watch.log.attempt
    if attempt.rescue and attempt.rescue.saved:
        if not any(answer.agreed for answer in context.runtime.rescue(RescuePhase("withdraw"), _STORAGE_SECONDS)):
            return False
        attempt.rescue = Rescue(f"it was withdrawn, since {doubt}", reached=attempt.rescue.reached)
        return True
    if attempt.rescue is None and context.runtime.rescuable().known:
        attempt.rescue = Rescue(doubt)
    return False


def _preview(context: Context) -> CheckpointChoice | None:
    return BackgroundCall(context.checkpointing.preview, context.clock).wait(_STORAGE_SECONDS)


def _expect(incident: Incident, checkpoint: Checkpoint | None) -> None:
    incident.checkpoint_step = checkpoint.step if checkpoint else None
    incident.checkpoint_time = checkpoint.modified if checkpoint else None


def _step_of(checkpoint: Checkpoint | None) -> int | None:
    return 0 if checkpoint is None else checkpoint.step if checkpoint.step_is_exact else None
