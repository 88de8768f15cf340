"""The sentences that every report shares. What is returned here is plain text, safe to print."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.model.diagnosis import Culprit, Diagnosis
from stallwatch.model.ranks import name_ranks
from stallwatch.model.run import Incident, Live, Moved, Run
from stallwatch.reporting.accounting import LOSSES, account_for, last_seen
from stallwatch.reporting.stacks import describe_groups
from stallwatch.reporting.text import count, one_line, step_of
from stallwatch.system.durations import format_duration
from stallwatch.system.text import abridge

_KINDS = {"stall": "Stall", "crash": "Crash", "warning": "Warning", "request": "Capture on request"}
_KINDS_BY_CAUSE = {"time-limit": "Time limit", "preempted": "Preemption", "resume-ignored": "Failed resume"}
_OUTCOMES = {"gave-up": "Gave up", "running": "Still running"}
_SICK_OUTCOMES = {"succeeded": "Finished sick", "running": "Still running, but sick"}
_MAX_PLACES = 4
some_paths = abridge

Fact = tuple[str, str]  # a label and its text: one line under a headline


class Place(NamedTuple):
    """A line of code, and all the culprits that stand at it."""

    who: str
    code: str
    source: str


def places(culprits: Sequence[Culprit]) -> list[Place]:
    """Group the culprits by their line of code."""
    together: dict[tuple[str | None, int | None, str | None], list[Culprit]] = {}
    for culprit in culprits:
        together.setdefault((culprit.file, culprit.line, culprit.function), []).append(culprit)
    found = []
    for (file, line, function), members in together.items():
        who = name_ranks(member.rank for member in members if member.rank is not None)
        if hosts := sorted({member.host for member in members if member.host}):
            who += f" on {hosts[0] if len(hosts) == 1 else count(len(hosts), 'host')}"
        code = (f"{file}:{line}" if line else file) if file else ""
        if function:
            code += f" in {function}"
        found.append(Place(one_line(who), one_line(code), one_line(members[0].source or "", 200)))
    return found


def sentence(text: str) -> str:
    """Capitalise the text, unless it starts with a name such as train.py or cpu_adam."""
    return text[0].upper() + text[1:] if re.match(r"[a-z]+(?:[ ,:]|\.?$|\. )", text) else text


def title(incident: Incident) -> str:
    """Name the incident, as in `Stall at step 7/12`."""
    kind = _KINDS_BY_CAUSE.get(incident.cause, _KINDS[incident.kind])
    if kind == _KINDS["crash"] and incident.exit_status is not None:
        kind += f" with exit status {incident.exit_status}"
    if incident.step_name and not incident.step_is_doubtful:
        return f"{kind} at {one_line(incident.step_name)}"
    if incident.stated_step is not None:
        return f"{kind} at step {step_of(incident.step, incident.total)}"
    return f"{kind} during start-up" if incident.phase == "startup" and incident.cause != "ended-early" else kind


def progress(live: Live) -> str:
    """Say how far a run has got, for a place that is labelled "step"."""
    return one_line(live.step_name.removeprefix("step ")) or step_of(live.step, live.total)


def headline(incident: Incident) -> str:
    return one_line(f"{title(incident)} ({incident.cause}): {incident.summary}")


def must_find(checkpoint: str) -> str:
    return f"the job has to find a checkpoint itself (stallwatch would pick {checkpoint})"


def decision(incident: Incident) -> str:
    """State the action and its reason."""
    action: str = incident.action
    if path := incident.resumed_from:
        action += f" from {path}" if incident.is_handed_over else f"; {must_find(path)}"
    return one_line(f"{action}. {sentence(incident.reason)}" if incident.reason else action)


def remedy_result(incident: Incident) -> str:
    result = {True: "it worked", False: "it did not help", None: "result not known yet"}[incident.remedy_worked]
    return one_line(f"{incident.remedy}: {result}")


def rescue_result(incident: Incident) -> str:
    """Say what was saved before the stop or why nothing was, and how much training is lost."""
    if not incident.rescue_note:
        return ""
    parts = [incident.rescue_note if incident.rescued else f"none, since {incident.rescue_note}"]
    if incident.steps_lost is not None:
        fate = "not saved" if incident.action == "stop" else "lost"
        bound, none = ("at least ", "no logged step") if incident.loss_is_from_log else ("", "no step")
        parts.append(
            f"{bound}{count(incident.steps_lost, 'step')} {fate}" if incident.steps_lost else f"{none} is lost"
        )
    if incident.seconds_saved:
        parts.append(f"{format_duration(incident.seconds_saved)} of training was saved")
    return one_line("; ".join(parts))


def recurrence(incident: Incident) -> str:
    seen = f"it happened {incident.repeats} times in a row, and " if incident.repeats > 1 else ""
    return f"This failure is deterministic: {seen}a restart is likely to fail at the same place."


def incident_facts(incident: Incident) -> list[Fact]:
    """List the lines that follow an incident's headline."""
    is_repeated = incident.evidence.lower() == incident.summary.lower().removesuffix(".")
    facts = [
        *_where(incident.culprits),
        ("evidence", "" if is_repeated else incident.evidence),
        *(("advice", advice) for advice in incident.advice),
        ("rescue", rescue_result(incident)),
        ("cleaned", abridge(incident.cleaned)),
        ("moved", abridge([_move(moved, incident.resumed_from) for moved in incident.moved])),
        ("remedy", remedy_result(incident) if incident.remedy else ""),
        ("recurs", recurrence(incident) if incident.deterministic else ""),
        ("action", decision(incident)),
    ]
    return [(label, text) for label, text in facts if text]


def outcome_name(run: Run) -> str:
    if run.was_refused:
        return "Not continued" if run.attempt_count else "Not started"
    if run.sickness and run.outcome in _SICK_OUTCOMES:
        return _SICK_OUTCOMES[run.outcome]
    return _OUTCOMES.get(run.outcome, run.outcome.capitalize())


def summary_with_sickness(run: Run) -> str:
    """Return the run's summary, which must not pass over a sickness, or one that was left to heal by itself."""
    warnings = (each for each in reversed(run.incidents) if each.cause == "nan-loss" and each.action == "notify")
    if run.sickness:
        news = f"{run.sickness.summary} (nan-loss)"
    elif run.outcome == "succeeded" and (last := next(warnings, None)) and last.attempt == run.attempt_count - 1:
        news = f"its loss was healthy at the end, but not throughout: see incident {last.number} (nan-loss)"
    else:
        return run.summary
    return run.summary if news in run.summary else "; ".join(filter(None, [news, run.summary]))


def run_headline(run: Run) -> str:
    tally = f"{count(run.attempt_count, 'attempt')}, {count(run.incident_count, 'incident')}"
    line = f"{outcome_name(run)} after {format_duration(last_seen(run) - run.started)} ({tally})."
    return one_line(f"{run.name and f'{run.name}: '}{line} {sentence(summary_with_sickness(run))}")


def run_facts(run: Run) -> list[Fact]:
    """List the lines that follow the run's headline: what its failures cost, and what cured them."""
    account = account_for(run)
    facts = []
    if account.lost:
        parts = ", ".join(
            f"{'about ' * (use == 'replaying')}{format_duration(account.seconds[use])} {use}"
            for use in LOSSES
            if account.seconds[use]
        )
        goodput = "" if account.goodput is None else f"goodput {account.goodput:.0%}; "
        facts.append(("time", f"{goodput}lost {format_duration(account.lost)} ({parts})"))
    if rescues := [incident.seconds_saved for incident in run.incidents if incident.rescued]:
        facts.append(("saved", f"{format_duration(sum(rescues))} of training, by {count(len(rescues), 'rescue')}"))
    caveats = next((each.resume_caveats for each in reversed(run.attempts) if each.resume_caveats), [])
    facts += [("resumed", caveat) for caveat in caveats]
    if run.mode == "observe":
        facts.append(("mode", "observe: nothing was signalled or removed"))
        if run.outcome == "succeeded" and not run.incident_count:
            read = "" if any(each.first_step_at for each in run.attempts) else ", but no training step was seen either"
            facts.append(("verdict", f"no stall or crash was seen{read}"))
    return facts + [("remedy", remedy_result(incident)) for incident in run.incidents if incident.remedy_worked]


def before_going_on(run: Run) -> str:
    """Say what to know before typing the command that goes on with a run, if anything."""
    last = run.incidents[-1] if run.incidents else None
    if last is None or last.attempt != run.attempt_count - 1 or last.action != "stop":
        return ""
    if last.cause == "resume-ignored":
        return "First mend how the job resumes, or it may begin again as it just did."
    if last.cause == "user-error" and last.phase == "startup":
        return "First mend the error, or the job may fail in the same way."
    if last.decided == "restart":
        return "First remove what kept it from restarting, or it may be refused again."
    if last.after_training or last.after_stage:
        return "Going on runs the command again, and may repeat the training that is done and replace its results."
    return ""


def omission(run: Run, shown: int) -> str | None:
    """Say that some incidents are left out, if they are."""
    if run.incident_count <= shown:
        return None
    return f"The last {shown} of {count(run.incident_count, 'incident')} are shown."


def lay_out(heading: str, facts: Sequence[Fact]) -> list[str]:
    """Format a heading with its facts indented below it."""
    return [heading, *(f"  {label + ':':<9} {one_line(text)}" for label, text in facts)]


def describe_diagnosis(diagnosis: Diagnosis) -> str:
    facts = _where(diagnosis.culprits) + [("advice", advice) for advice in diagnosis.advice]
    verdict = "\n".join(lay_out(one_line(f"{diagnosis.cause}: {diagnosis.summary}"), facts))
    return "\n\n".join([verdict, *describe_groups(diagnosis.groups, diagnosis.culprits)])


def _move(moved: Moved, resumed_from: str | None) -> str:
    """Where an earlier save was put back, one path stands for two files."""
    is_replaced = resumed_from and f"{moved.source}/".startswith(f"{resumed_from}/")
    what = f"what the job had written over {moved.source}," if is_replaced else moved.source
    return f"{what} to {moved.destination}"


def _where(culprits: Sequence[Culprit]) -> list[Fact]:
    found = places(culprits)
    facts = [
        ("where", who + (f", {code}" if code else "") + (f": {source}" if source else ""))
        for who, code, source in found[:_MAX_PLACES]
    ]
    if len(found) > _MAX_PLACES:
        facts.append(("where", f"and {count(len(found) - _MAX_PLACES, 'more place')}"))
    return facts
