"""The states of a running attempt: watch it, classify its exit, and assess what went wrong."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

from stallwatch.loop import recovery, rescue
from stallwatch.loop.context import Context
from stallwatch.loop.shutdown import ask_scheduler
from stallwatch.loop.states import Assess, Ended, Exited, Rescuing, Response, ShutDown, Trigger, Watching
from stallwatch.reporting.summary import sentence
from stallwatch.system.signals import SHUTDOWN_SIGNALS

if TYPE_CHECKING:
    from stallwatch.loop.watch import Watch

_TOLD_TO_END = {128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)}
_MAX_TRIES, _RETRY_SECONDS = 3, 2.0


def watch_job(context: Context, state: Watching) -> Assess | Exited | ShutDown | Ended:
    """Watch the attempt until something calls for a response."""
    watch = state.watch
    while True:
        watch.poll(watch.tick_seconds())
        if check := context.checkpointing.resume_check:
            check.loaded |= any(event.event == "loaded" for event in watch.update.events)
        while number := context.signals.take():
            if watch.attached and number in SHUTDOWN_SIGNALS:  # a job that we did not start is not ours to end
                return watch.end_run("interrupted", 128 + number, "the watch was ended, and the job was left running")
            rescue.before_signal(context, watch, number)
            if not watch.attached and context.runtime.pass_on(number) and number in SHUTDOWN_SIGNALS:
                return ShutDown(watch, number)
        rescue.on_request(context, watch)
        if watch.update.ended:
            return Exited(watch)
        if trigger := watch.find_trigger():
            return Assess(watch, _with_cause_of_loss(context, trigger) if trigger.cause == "dead-rank" else trigger)
        if context.checkpointing.objection and not watch.paused:
            return recovery.stop_for_objection(context, watch)


def _with_cause_of_loss(context: Context, trigger: Trigger) -> Trigger:
    """Ask the platform why a node has gone. One that it took back has not stalled."""
    with context.log_exceptions("asking why a node has gone"):
        cause = context.runtime.platform.cause_of_loss(context.runtime.roster)
        return trigger._replace(kind="ending" if cause == "preempted" else trigger.kind, cause=cause)
    return trigger


def classify_exit(context: Context, state: Exited) -> Assess | ShutDown | Ended:
    """Tell a success, and an end that somebody asked for, from a crash."""
    from stallwatch.diagnosis.logs import explain_log

    watch, status = state.watch, state.watch.update.exit_status
    finished = status == 0 and watch.log.steps_left == 0
    ending = None if finished else ask_scheduler(context, 1 if status is None else status, watch.log.text)
    if ending and ending.cause != "failed":
        return ShutDown(watch, ending=ending)
    if status is None and watch.attached and explain_log(watch.log.text) is None:  # only its parent learns the status
        summary = "the job has ended; its exit status is not known, and its log shows no failure"
        context.say(sentence(f"{summary}."))
        return watch.end_run("interrupted" if watch.log.steps_left else "succeeded", 0, summary)
    if status == 0 and (torn := _torn_result(context, watch)):
        return watch.end_run("failed", 1, torn)
    if status == 0:
        trigger = _doubt_success(context, watch)
        return Assess(watch, trigger) if trigger else _succeed(context, watch)
    if status in _TOLD_TO_END and not ending:
        return ShutDown(watch)
    if watch.paused:
        return watch.end_run("interrupted", status or 1, "the job ended while supervision was paused")
    return Assess(watch, Trigger("crash", status=status), own_failure=bool(ending))


def _torn_result(context: Context, watch: Watch) -> str:
    if not (context.enforcing and watch.log.attempt.number):
        return ""
    from stallwatch.loop import finishing

    return finishing.torn_result(context)


def _doubt_success(context: Context, watch: Watch) -> Trigger | None:
    """Return what calls for an incident although the job's status is 0."""
    from stallwatch.loop import finishing

    with context.log_exceptions("checking how the job ended"):
        if not watch.paused and (evidence := finishing.hidden_crash(context, watch.log)):
            return Trigger("crash", evidence)
        is_new = watch.log.health.is_confirmed or not watch.log.health.sickness
        if is_new and not watch.paused and (notice := watch.warnings.of_last_sickness(watch.log.attempt.sickness)):
            return Trigger("warning", notice.sentence, notice.cause, status=0)
        if evidence := finishing.shortfall(context.run) or finishing.idle_restart(context.run, watch.log):
            return Trigger("warning", evidence, "ended-early")
    return None


def _succeed(context: Context, watch: Watch, summary: str = "") -> Ended:
    watch.score_remedy(worked=not watch.log.attempt.sickness)
    if watch.close_attempt():
        context.say("The job has left processes running in the background; they were not touched.")
    return Ended("succeeded", 0, summary)


def assess(context: Context, state: Assess) -> Rescuing | Watching | ShutDown | Ended:
    """Capture, diagnose, decide and record. If a fault of ours gets in the way, try again."""
    from stallwatch.loop import assessment

    watch, trigger = state.watch, state.trigger
    crashed, ended_early = trigger.kind == "crash", trigger.cause == "ended-early"
    for _ in range(_MAX_TRIES):
        with context.log_exceptions("assessing the job"):
            findings = assessment.capture(context, watch, trigger)
            if crashed and findings.diagnosis.signalled and not state.own_failure:
                return ShutDown(watch)
            overtaken = trigger.kind == "stall" and not trigger.urgent and watch.has_moved_on()
            if overtaken or (context.signals.shutdown and not watch.update.ended):
                break
            decision = assessment.decide(context, findings)
            incident = assessment.record(context, findings, decision)
            if decision.action != "notify":
                return Rescuing(Response(watch, findings, decision, incident))
            context.announce(incident)
            if crashed:  # a job that is only observed keeps even a status that hides the crash
                kept = watch.update.exit_status == 0 and not context.enforcing
                return watch.end_run("failed", 0 if kept else trigger.status or 1, incident.summary)
            return _succeed(context, watch, incident.summary) if ended_early else Watching(watch)
        context.signals.sleep(_RETRY_SECONDS)
    if crashed:
        return watch.end_run("failed", trigger.status or 1, "an internal error kept the crash from being assessed")
    if ended_early:
        return _succeed(context, watch, trigger.evidence)
    watch.rearm()
    return Watching(watch)
