"""From a trigger to a recorded incident: capture, diagnose, decide, record. Nothing here harms the job."""

import os
from functools import partial

from msgspec.structs import replace

from stallwatch.diagnosis.advice import advice_on_given_path
from stallwatch.diagnosis.diagnose import diagnose
from stallwatch.diagnosis.exceptions import wrong_kind_of_path
from stallwatch.diagnosis.logs import explain_log
from stallwatch.diagnosis.scrubbing import unblamed
from stallwatch.diagnosis.slow_ranks import diagnose_stragglers
from stallwatch.diagnosis.verdict import conclude, sentence
from stallwatch.judge import action
from stallwatch.judge.action import Decision
from stallwatch.judge.hosts import host_at_fault, lagged_elsewhere, should_leave
from stallwatch.loop.context import Context
from stallwatch.loop.finishing import doubt_at_exit, stage_that_would_repeat, would_repeat_training
from stallwatch.loop.incidents import IncidentBuilder
from stallwatch.loop.scheduler import Ending, Scheduler
from stallwatch.loop.states import Trigger
from stallwatch.loop.watch import Watch
from stallwatch.model.checkpoints import CheckpointChoice
from stallwatch.model.diagnosis import Diagnosis, Evidence
from stallwatch.model.run import Incident
from stallwatch.reporting.capture import capture_files
from stallwatch.system import mounts
from stallwatch.system.calls import BackgroundCall
from stallwatch.system.release import VERSION

_DIAGNOSIS_SECONDS = 30.0
_PREVIEW_SECONDS = 30.0
_SKIPPING_ADVICE = (
    "The weights no longer change. Use bf16 in place of fp16, or find the layer whose gradient overflows."
)
_RECOUNTING_ADVICE = (
    "It read its checkpoint, but counts from the start, so it repeats its schedule and reuses its saves' names. "
    "Have it restore its step too, or let it run with --set checkpoints.verify_resume=false."
)
_IGNORED_ARGUMENTS_ADVICE = (
    "It began again in spite of --resume-args. Check that those make the script load its checkpoint and its step; "
    'a shell script must pass its arguments on with "$@".'
)
_IGNORED_VARIABLE_ADVICE = (
    "It began again, though its code names $STALLWATCH_CHECKPOINT. Check that it loads that path, and its step."
)
_FAILED_RESUME_ADVICE = (
    "This start was a resume. Check how the script takes its checkpoint and its resume arguments, "
    "and whether it has any training left to do."
)
_OWN_VERSIONS = {"stallwatch": VERSION, "kernel": os.uname().release}


def capture(context: Context, watch: Watch, trigger: Trigger) -> IncidentBuilder:
    """Gather the evidence and diagnose it. Whatever part of that fails is left out."""
    noticed, snapshots, evidence = context.clock.unix_time(), [], Evidence()
    preview = BackgroundCall(context.checkpointing.preview, context.clock)
    if not trigger.urgent and trigger.kind != "ending":
        with context.log_exceptions("capturing"):
            snapshots = context.runtime.capture(may_signal=context.enforcing and trigger.kind == "stall")
    choice = preview.wait(0.0 if trigger.urgent else _PREVIEW_SECONDS)
    with context.log_exceptions("gathering the evidence"):
        evidence = watch.evidence(snapshots, context.redactor)
    evidence.exit_status = (trigger.status or 1) if trigger.kind == "crash" else None
    evidence.quiet_seconds = watch.verdict.quiet_seconds if trigger.kind == "stall" else None
    trigger = trigger._replace(evidence=context.redactor.text(trigger.evidence))
    diagnosis = diagnose_trigger(context, watch, trigger, evidence, choice)
    return IncidentBuilder(watch, trigger, noticed, evidence, diagnosis, choice)


def diagnose_trigger(
    context: Context, watch: Watch, trigger: Trigger, evidence: Evidence, choice: CheckpointChoice | None
) -> Diagnosis:
    """Diagnose within a time limit. A cause that the trigger knows stands, and a healthy job is not blamed."""
    if choice:
        evidence.has_checkpoint = None if choice.unread else choice.checkpoint is not None
        evidence.usable_weights = choice.usable_weights
        evidence.resumable_step = choice.checkpoint.step if choice.checkpoint else None
    call = BackgroundCall(partial(context.log_exceptions("diagnosing")(diagnose), evidence), context.clock)
    found = call.wait(_DIAGNOSIS_SECONDS) or conclude("unknown", f"the diagnosis {call.problem or 'failed'}")
    if trigger.cause == "slowdown" and watch.warnings.stragglers:
        return diagnose_stragglers(watch.warnings.stragglers, evidence.snapshots)
    if trigger.cause and trigger.cause != "unknown":
        sickness = watch.log.attempt.sickness if trigger.cause == "nan-loss" else None
        advice = [_SKIPPING_ADVICE] if sickness and sickness.kind == "skipping" else []
        if trigger.cause == "resume-ignored" and context.run.saves.reads_variable and watch.log.attempt.resumed_from:
            advice = [_IGNORED_VARIABLE_ADVICE]
        if trigger.cause == "resume-ignored" and context.policy.checkpoints.resume_args:
            advice = [_IGNORED_ARGUMENTS_ADVICE] if watch.log.attempt.resumed_from else []
        if trigger.cause == "resume-ignored" and (protected := context.run.saves.protected) and protected.loaded:
            advice = [_RECOUNTING_ADVICE]
        return replace(conclude(trigger.cause, trigger.evidence, advice=advice), groups=unblamed(found).groups)
    alive = [(node.host, each.pid) for node in evidence.snapshots for each in node.processes]
    if trigger.kind == "crash" and (first := watch.log.scripts.failed_before(found.summary, alive)):
        how = f"raised {first.failure.type}" if first.failure else "failed" if first.how else "was killed"
        story = f"{first.name} {how}, and the shell went on to {watch.log.scripts.last_name}, which failed too"
        return _explain_hidden_failure(context, watch) or conclude("unknown", story)
    if trigger.kind == "crash" and trigger.evidence and found.cause == "unknown" and not found.culprits:
        return _explain_hidden_failure(context, watch) or replace(found, summary=sentence(trigger.evidence))
    if trigger.kind == "warning":
        return replace(unblamed(found), summary=trigger.evidence)
    if trigger.kind == "request" and watch.verdict.state not in ("frozen", "paused"):
        return replace(unblamed(found), summary=f"the job is {watch.verdict.state}")
    if (given := watch.log.attempt.resumed_from) and wrong_kind_of_path(found.summary) and not watch.log.stepped:
        given, resume_args = mounts.to_theirs(given, context.run.saves.mounts), context.policy.checkpoints.resume_args
        found.advice = advice_on_given_path(evidence.log, given, resume_args) or found.advice
    elif given and found.cause == "user-error" and not watch.log.stepped:
        found.advice = [_FAILED_RESUME_ADVICE, *found.advice]
    return found


def _explain_hidden_failure(context: Context, watch: Watch) -> Diagnosis | None:
    """Diagnose a script's exception by itself. In the log, the steps of the next script make it look outlived."""
    driven, script = watch.log.driven.failed, watch.log.scripts.failed
    failure = driven[1] if driven else script.failure if script else None
    found = explain_log(context.redactor.text(f"{failure.type}: {failure.message}")) if failure else None
    return found if found and found.cause != "unknown" else None


def decide(context: Context, findings: IncidentBuilder, ending: Ending | None = None) -> Decision:
    """Make an incident's one decision, from the policy, the mode and the scheduler's facts. It changes nothing."""
    if findings.trigger.kind == "request":
        return Decision("notify", "a capture was asked for")
    if ending and ending.requeued:
        return Decision("requeue", "the scheduler has queued it again")
    facts = findings.failure_facts(context.policy, can_restart=bool(context.job.command))
    if findings.diagnosis.cause == "exit-hang":
        facts.doubt = doubt_at_exit(context, findings.monitor.log, findings.evidence.snapshots)
    facts.finished_stage = stage_that_would_repeat(context, findings.monitor.log, findings.choice)
    sickness = findings.monitor.log.attempt.sickness
    facts.has_earlier_checkpoint &= not sickness  # then one checkpoint is not the measure of a rollback
    facts.work_done |= facts.kind != "warning" and would_repeat_training(context, findings)
    evicted = findings.trigger.cause == "preempted" and not ending
    decision = (action.decide_after_eviction if evicted else action.decide)(facts, context.run, context.policy)
    if decision.action == "notify":
        return decision
    if decision.action == "requeue" and (earlier := lagged_elsewhere(findings.diagnosis, context.run)):
        grounds = f"the job has been moved for rank {earlier.rank} before, and that did not help"
        return Decision("notify", grounds, rule=decision.rule)
    rule = None if decision.rule is None else context.policy.rules[decision.rule]
    if sickness and decision.action == "restart" and rule and rule.do == "rollback":
        decision = replace(decision, rollback=True, grounds=f"{decision.grounds}, going back to before it fell sick")
    if not context.enforcing:
        verb = "end" if decision.action == "finish" else decision.action
        grounds = f"the job is only observed; enforce mode would {verb} it ({decision.reason})"
        return Decision("notify", grounds, rule=decision.rule)
    if ending and decision.action != "requeue":
        hint = f"a rule {{when: {{cause: {ending.cause}}}, do: requeue}} would queue it again"
        return Decision("stop", hint if decision.rule is None else decision.reason, rule=decision.rule)
    return _with_scheduler(context, context.scheduler, findings, decision) if context.scheduler else decision


def _with_scheduler(context: Context, scheduler: Scheduler, findings: IncidentBuilder, decision: Decision) -> Decision:
    """Fit a decision to what the scheduler allows, and move the job off a host that keeps failing."""
    diagnosis, hosts = findings.diagnosis, scheduler.host_count
    host = host_at_fault(diagnosis.cause, diagnosis.culprits, hosts)
    leaves = host and should_leave(host, diagnosis, decision, context.run, context.policy.restart, hosts, findings.time)
    broken = diagnosis.cause == "gpu-fault" and decision.action == "restart"  # a spare costs no wait, so once is enough
    if host and (leaves or broken or decision.action == "requeue") and scheduler.has_spare_for(host):
        grounds = f"{host} is at fault, and a spare takes its place"
        return replace(decision, action="restart", grounds=grounds, deterministic=False, requeue=(host,))
    if decision.action == "requeue":
        if host and not scheduler.why_not_requeue([host]):
            return replace(decision, requeue=(host,), remark=f"; {host} is left out")
        if problem := scheduler.why_not_requeue([]):
            return replace(decision, remark=f", but {problem}; submit it again")
        return replace(decision, requeue=())
    if not host or not leaves:
        return decision
    fault = f"{host} was at fault twice"
    if problem := scheduler.why_not_requeue([host]):
        return replace(decision, remark=f"; {fault}, but {problem}")
    return replace(
        decision, action="requeue", grounds=f"{fault}, and is left out", deterministic=False, requeue=(host,)
    )


def record(context: Context, findings: IncidentBuilder, decision: Decision) -> Incident:
    """Add the incident to the journal, with its capture if that can be rendered."""
    run, files = context.run, {}
    incident = findings.build(run.incident_count + 1, decision)
    incident.first_epoch = next((each.first_epoch for each in run.attempts if each.step is not None), None)
    run.versions = _OWN_VERSIONS | run.versions
    for snapshot in findings.evidence.snapshots:
        run.versions |= snapshot.versions
    with context.log_exceptions("writing the capture"):
        files = capture_files(findings.evidence)
    context.journal.add_incident(incident, files)
    return incident
