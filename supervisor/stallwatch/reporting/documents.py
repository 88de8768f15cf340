"""The JSON that scripts read. Every key is always there; an unknown value is null."""

from copy import copy
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from stallwatch.model.diagnosis import Diagnosis, StackGroup
from stallwatch.model.run import Incident, Run
from stallwatch.reporting.accounting import account_for
from stallwatch.reporting.summary import summary_with_sickness

# Released keys that are copied as they are. A field that is added to a record stays private until it is listed here.
_INCIDENT_KEYS = ("number", "time", "attempt", "kind", "cause", "phase", "exit_status", "summary")
_DECISION_KEYS = ("advice", "action", "deterministic", "remedy", "remedy_worked", "cleaned", "resumed_from", "capture")
_LOSS_KEYS = ("rescued", "steps_lost")
_RUN_KEYS = ("outcome", "incident_count", "exit_status", "command", "cwd", "host", "mode", "started", "ended")


def _copy(record: object, *keys: str) -> dict[str, Any]:
    return {key: copy(getattr(record, key)) for key in keys}


def group_json(group: StackGroup) -> dict[str, Any]:
    frames = [asdict(frame) | {"source": frame.source or None} for frame in group.frames]
    return _copy(group, "ranks", "workers", "culprit") | {"doing": group.doing or None, "frames": frames}


def diagnosis_json(diagnosis: Diagnosis) -> dict[str, Any]:
    return _copy(diagnosis, "cause", "summary", "advice") | {
        "culprits": [asdict(culprit) for culprit in diagnosis.culprits],
        "groups": [group_json(group) for group in diagnosis.groups],
    }


def incident_json(incident: Incident) -> dict[str, Any]:
    """Describe an incident without its stacks or log lines, so that it fits a log line or a notification."""
    return _copy(incident, *_INCIDENT_KEYS, *_DECISION_KEYS, *_LOSS_KEYS) | {
        "step": incident.stated_step,
        "total": incident.stated_total,
        "evidence": incident.evidence or None,
        "reason": incident.reason or None,
        "culprits": [asdict(culprit) for culprit in incident.culprits],
        "moved": [asdict(moved) for moved in incident.moved],
    }


def run_json(run: Run) -> dict[str, Any]:
    renamed = {"attempts": run.attempt_count, "summary": summary_with_sickness(run) or None, "name": run.name or None}
    return _copy(run, *_RUN_KEYS) | _copy(run.live, "step", "total") | renamed


def status_json(run: Run, state_dir: Path) -> dict[str, Any]:
    live = _copy(run.live, "state", "phase", "quiet_seconds", "deadline_seconds") | _copy(run, "supervisor_pid")
    watched = run.outcome == "running" and run.supervisor_pid is not None
    return run_json(run) | (live if watched else dict.fromkeys(live)) | {"state_dir": str(state_dir)}


def report_json(run: Run, state_dir: Path) -> dict[str, Any]:
    account = account_for(run)
    return run_json(run) | {
        "state_dir": str(state_dir),
        "goodput": None if account.goodput is None else round(account.goodput, 4),
        "seconds": {use: round(seconds, 3) for use, seconds in account.seconds.items()},
        "cleaned_at_start": list(run.cleaned_at_start),
        "versions": dict(run.versions),
        "incidents": [
            incident_json(incident) | {"groups": [group_json(group) for group in incident.groups]}
            for incident in run.incidents
        ],
    }
