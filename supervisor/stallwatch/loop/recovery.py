"""The states that carry out a decision: stop the job, then clean up after it."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from stallwatch.cluster.agent import CLEAN_SECONDS
from stallwatch.cluster.messages import Clean
from stallwatch.judge.action import DAY, PRIVATE_CACHE, REBUILD
from stallwatch.loop.context import Context
from stallwatch.loop.job import remedy_environment
from stallwatch.loop.states import Choosing, Cleaning, Ended, Response, Stopping
from stallwatch.model.cleanup import CleanupResult
from stallwatch.model.diagnosis import Remedy
from stallwatch.model.policy import Rule
from stallwatch.model.run import GAVE_UP as GAVE_UP
from stallwatch.model.run import Incident, Outcome
from stallwatch.reporting.documents import incident_json
from stallwatch.reporting.summary import some_paths
from stallwatch.system.calls import BackgroundCall
from stallwatch.system.durations import format_duration

if TYPE_CHECKING:
    from stallwatch.loop.watch import Watch

_CLEAN_SECONDS = CLEAN_SECONDS + 10  # a sweep that we abandon has stopped removing by then
_MAX_PATHS = 500


def stop(context: Context, state: Stopping) -> Cleaning | Ended:
    """Write down what the decision means for later attempts, so that a successor can finish it, and stop the job."""
    run, (watch, findings, decision, incident) = context.run, state.response
    watch.score_remedy(worked=decision.repeats == 1)
    if decision.action in ("restart", "requeue") and decision.counted:
        run.restarts = [*(when for when in run.restarts if incident.time - when < DAY), incident.time]
    if decision.remedy:
        _adopt_remedy(context, decision.remedy)
    if watch.log.progress.saves:  # what was rejected may have been written anew
        run.rejected_checkpoints = []
    watch.log.attempt.rolls_back = decision.rollback and watch.log.attempt.sickness is not None
    if decision.rollback and not watch.log.attempt.rolls_back and findings.choice and findings.choice.checkpoint:
        run.rejected_checkpoints = [*run.rejected_checkpoints, findings.choice.checkpoint.path]
    context.journal.save()
    context.journal.flush(0.0 if findings.trigger.urgent else 2.0)
    if incident.kind != "crash" and incident.cause != "ended-early":
        context.say(f"Stopping the job: {incident.evidence or incident.summary}.")
    if survivors := watch.stop_job(at_once=findings.trigger.urgent):
        return _requeue_or_give_up(context, state.response, survivors)
    return Cleaning(state.response, decision.requeue)


def stop_for_objection(context: Context, watch: "Watch") -> Ended:
    """End the run over what its restart is doing. The job gets no grace, in which it might save that state."""
    context.say("Stopping the restarted job.")
    if survivors := watch.stop_job(at_once=True):
        return end_with_survivors(survivors)
    remove_leftovers(context)
    return watch.end_run("gave-up", GAVE_UP, context.checkpointing.objection)


def clean(context: Context, state: Cleaning) -> Choosing | Ended:
    """Remove the attempt's leftovers. If the job is to start again, replace its nodes or run the rule's command."""
    watch, findings, decision, incident = state.response
    locks = {each.lock.path for node in findings.evidence.snapshots for each in node.processes if each.lock}
    builds = findings.diagnosis.failed_builds if incident.remedy == REBUILD else []
    failed_start = not watch.log.stepped and any(attempt.first_step_at for attempt in context.run.attempts)
    result = remove_leftovers(context, sorted(locks), builds, incident.log_tail if failed_start else None)
    incident.cleaned = result.removed
    if result.removed and not result.blocked_locks:
        incident.advice = [each for each in incident.advice if "`stallwatch clean`" not in each]
    _name_suspects(context, incident, result)
    blocked = result.blocked_locks or result.blocked_builds
    if blocked and incident.action == "restart" and PRIVATE_CACHE not in context.run.remedies:
        _adopt_remedy(context, Remedy(PRIVATE_CACHE))
        incident.remedy = PRIVATE_CACHE
    watch.close_attempt()
    if incident.action == "restart" and state.requeue and context.scheduler:
        context.scheduler.use_spares(state.requeue)
    hosts = [culprit.host for culprit in incident.culprits if culprit.host]
    if incident.action != "restart" and not (incident.action == "requeue" and context.runtime.replace(hosts)):
        if incident.action == "stop":
            _undo_unhelpful_moves(context, incident)
        context.announce(incident)
        return end_after(incident)._replace(requeue=state.requeue)
    if decision.command and (problem := _run_command(context, decision.command, incident)):
        return give_up(context, incident, end_after(incident)._replace(summary=f"the rule's command {problem}"))
    return Choosing(state.response)


def remove_leftovers(
    context: Context, locks: Sequence[str] = (), builds: Sequence[str] = (), failed_start: str | None = None
) -> CleanupResult:
    settings = context.policy.cleanup
    if not (settings.shm or settings.locks or settings.files):
        return CleanupResult()
    moved = remedy_environment(context.run, context.policy).get("TORCH_EXTENSIONS_DIR")
    order = Clean([*locks], [*builds], moved, failed_start)
    call = BackgroundCall(partial(context.runtime.clean, order), context.clock)
    result = call.wait(_CLEAN_SECONDS) or CleanupResult()
    if call.problem:
        context.say(f"Cleanup is skipped ({call.problem}).")
    del result.removed[_MAX_PATHS:]
    return result


def _name_suspects(context: Context, incident: Incident, result: CleanupResult) -> None:
    suspects = sorted(result.suspects, key=lambda kept: kept.path)
    incident.left_in_place = [kept.path for kept in suspects[:_MAX_PATHS]]
    if suspects:
        paths = some_paths(incident.left_in_place)
        incident.advice.append(
            f"If a start stops at {paths}, move it away. It was left in place: {suspects[0].reason}."
        )


def _undo_unhelpful_moves(context: Context, incident: Incident) -> None:
    if not any(each.moved for each in context.run.incidents):
        return
    from stallwatch.checkpoints.undo import put_back, unhelpful_moves

    undone = BackgroundCall(partial(put_back, unhelpful_moves(context.run)), context.clock).wait(_CLEAN_SECONDS)
    if undone and undone.restored:
        incident.advice.append(f"Moving checkpoints aside did not help, so {some_paths(undone.restored)} was put back.")


def end_after(incident: Incident) -> Ended:
    """Return how the run ends when the job is not started again."""
    if incident.action == "finish":
        return Ended("succeeded", 0, incident.reason)
    if incident.action == "requeue":
        return Ended("interrupted", GAVE_UP, "the run is left open for the next start")
    if incident.kind == "crash" and incident.cause != "preempted":
        return Ended("failed", incident.exit_status or 1, incident.reason)
    return Ended("gave-up", GAVE_UP, incident.reason)


def end_with_survivors(survivors: list[str]) -> Ended:
    """End with the attempt unclosed, which leaves the run open. A silent node is no failure of the job."""
    outcome: Outcome = "gave-up" if any(each.startswith("pid ") for each in survivors) else "interrupted"
    return Ended(outcome, GAVE_UP, f"{some_paths(survivors)} could not be ended, and two copies must never run")


def give_up(context: Context, incident: Incident, end: Ended) -> Ended:
    """End the run because the incident's decision could not be carried out."""
    incident.decided, incident.action, incident.reason = incident.action, "stop", end.summary
    context.announce(incident)
    return end


def _requeue_or_give_up(context: Context, response: Response, survivors: list[str]) -> Cleaning | Ended:
    """Get away from processes that would not end by a requeue, after which the scheduler sees to them."""
    scheduler, incident = context.scheduler, response.incident
    if scheduler and incident.action in ("restart", "requeue"):
        hosts = tuple(scheduler.unsafe_hosts())
        # When most hosts fail at once, the fault lies in what they share.
        for avoid in [hosts, ()] if 2 * len(hosts) <= scheduler.host_count + 1 else [()]:
            if not scheduler.why_not_requeue(avoid):
                incident.decided, incident.action = incident.action, "requeue"
                incident.reason = f"its tasks on {', '.join(hosts[:4])} could not be shown to have ended"
                incident.reason += ", so it goes on elsewhere" if avoid else ""
                return Cleaning(response, avoid)
    return give_up(context, incident, end_with_survivors(survivors))


def _adopt_remedy(context: Context, remedy: Remedy) -> None:
    variables = remedy.environment
    if remedy.name == PRIVATE_CACHE:
        variables = {"TORCH_EXTENSIONS_DIR": str(context.job.state_dir / "torch_extensions")}
    context.run.remedies = {**context.run.remedies, remedy.name: context.redactor.environment(variables)}


def _run_command(context: Context, rule: Rule, incident: Incident) -> str | None:
    """Run a rule's command, and return what went wrong, if anything did."""
    environment = context.job.environment | {
        "STALLWATCH_CAUSE": incident.cause,
        "STALLWATCH_STEP": "" if incident.stated_step is None else str(incident.step),
        "STALLWATCH_STATE_DIR": str(context.job.state_dir),
        # A variable holds 128 kB at most.
        "STALLWATCH_INCIDENT": json.dumps(incident_json(incident) | {"cleaned": incident.cleaned[:50]}),
    }
    try:
        process = subprocess.Popen(
            rule.command, env=environment, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
        )
    except OSError as error:
        return f"could not be run ({error.strerror})"
    context.signals.sleep(rule.timeout, until=lambda: process.poll() is not None)
    if process.poll() is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # it is not reaped yet, so the number is still its own
        BackgroundCall(process.wait, context.clock).wait(5.0)
        return f"did not end within {format_duration(rule.timeout)}"
    return f"exited with status {process.returncode}" if process.returncode else None
