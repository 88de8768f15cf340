"""Reads and writes a job's StallwatchRun: which pod is its judge, its status, and a journal that outlives the pods."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stallwatch.model.run import Incident, Run
from stallwatch.platforms.kubernetes import names
from stallwatch.platforms.kubernetes.api import Api
from stallwatch.platforms.kubernetes.exchange import SharedRun
from stallwatch.platforms.kubernetes.grouping import Group
from stallwatch.platforms.kubernetes.stored import (
    PLURAL,
    VERSION,
    JudgeClaim,
    Placement,
    RunSummary,
    StoredRun,
    closing_steps,
)
from stallwatch.reporting.plain import render_text
from stallwatch.system.errors import NodesMissing, StallwatchError
from stallwatch.system.files import encode_json

_OWN_STATUSES = (NodesMissing.exit_status, StallwatchError.exit_status)
_MAX_JOURNAL_BYTES = 256 << 10
_MAX_REPORT_LENGTH = 64 << 10


class RunResource:
    """Makes the API requests for one job's StallwatchRun."""

    def __init__(self, api: Api, group: Group, outlives_job: bool) -> None:
        self._api, self._group, self._path = api, group, f"{PLURAL}/{group.record_name}"
        self._owner = None if outlives_job else group.owner
        self._says_running = False  # as far as this judge has written

    def read(self) -> StoredRun | None:
        return self._api.get(VERSION, self._path, StoredRun)

    def claim(self, claim: JudgeClaim, stored: StoredRun | None) -> bool:
        """Try to become the judge. Of the pods that try with the same `stored`, one succeeds."""
        self._says_running = False
        goes_on = stored if stored and not stored.status.is_final else None
        labels = self._labels(goes_on.placement if goes_on else Placement())
        metadata: dict[str, Any] = {"name": self._group.record_name, "labels": labels}
        if self._owner:
            metadata["ownerReferences"] = [self._owner]
        body = {"apiVersion": VERSION, "kind": "StallwatchRun", "metadata": metadata, "judge": claim}
        if stored is None:
            return self._api.create(VERSION, PLURAL, msgspec.to_builtins(body, str_keys=True))
        metadata["resourceVersion"] = stored.metadata.resource_version
        if goes_on:
            body |= {name: getattr(goes_on, name) for name in ("status", "placement", "journal", "trainings")}
        return self._api.update(VERSION, self._path, msgspec.to_builtins(body, str_keys=True))

    def publish(self, claim: JudgeClaim, journal: SharedRun | None, placement: Placement) -> bool:
        """Write the claim and the journal. Returns False if another pod is the judge now."""
        fields: dict[str, Any] = {"judge": claim, "placement": placement}
        if placement.avoid:
            fields["metadata/labels"] = self._labels(placement)
        if journal:
            run = journal.run
            fields |= {"status": _summarise(run), "journal": _encode_to_fit(run), "trainings": journal.trainings}
        steps = [{"op": "test", "path": "/judge/uid", "value": claim.uid}]
        is_running = journal is not None and journal.run.outcome == "running"
        # An uninstall closes the record a moment before it takes our rights, so a closed one is passed over once.
        if may_be_closed := is_running and self._says_running:
            steps.append({"op": "test", "path": "/status/outcome", "value": "running"})
        steps += [{"op": "add", "path": f"/{name}", "value": value} for name, value in fields.items()]
        written = self._api.patch(VERSION, self._path, msgspec.to_builtins(steps, str_keys=True))
        is_ours = written or (may_be_closed and (stored := self.read()) is not None and stored.judge.uid == claim.uid)
        self._says_running = written and is_running
        return is_ours

    def close(self, claim: JudgeClaim, run: Run) -> None:
        """Say that the judge's pod ends although its run has not, unless another pod is the judge by now."""
        steps = closing_steps(_summarise(run).report, f"the judge's pod {claim.pod} has ended")
        self._api.patch(VERSION, self._path, [{"op": "test", "path": "/judge/uid", "value": claim.uid}, *steps])

    def _labels(self, placement: Placement) -> dict[str, str]:
        return {names.JOB_LABEL: self._group.label} | ({names.AVOIDS_LABEL: "true"} if placement.avoid else {})


def inheritance(stored: StoredRun) -> SharedRun | None:
    """Return the previous judge's journal. That its end was an eviction shows only now that the job goes on."""
    if stored.status.is_final or (run := stored.run()) is None:
        return None
    told_to_end = run.outcome == "interrupted" and run.exit_status not in _OWN_STATUSES and run.mode == "enforce"
    ended_attempts = {each.attempt for each in run.incidents if each.action != "notify"}
    if told_to_end and run.attempts and run.attempts[-1].number not in ended_attempts:
        run.incident_count += 1
        summary, attempt = f"pod {stored.judge.pod} was deleted or evicted", run.attempts[-1].number
        incident = Incident(run.incident_count, run.ended or 0.0, attempt, "crash", "preempted", summary, "restart")
        incident.step, incident.total, incident.phase = run.live.step, run.live.total, run.live.phase
        incident.step_name = run.live.step_name
        incident.reason = "restart.max does not count an eviction"
        if rescue := run.attempts[-1].rescue:
            incident.rescued, incident.rescue_note = rescue.saved, rescue.note
            incident.steps_lost = 0 if rescue.saved else None
        run.incidents.append(incident)
    return SharedRun(run, stored.trainings)


def _summarise(run: Run) -> RunSummary:
    steps = [run.live.step, *(each.stated_step for each in reversed(run.incidents))]  # a new attempt has none yet
    return RunSummary(
        outcome=run.outcome,
        mode=run.mode,
        state=run.live.state if run.outcome == "running" else "",
        step=next((step for step in steps if step is not None), None),
        attempts=run.attempt_count,
        incidents=run.incident_count,
        cause=run.incidents[-1].cause if run.incidents else "",
        exit_status=run.exit_status,
        ended=run.ended,
        updated=datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
        report=render_text(run, Path(names.SHARED, "state"))[-_MAX_REPORT_LENGTH:] + "\n",
    )


def _encode_to_fit(run: Run) -> str:
    """Encode a run, dropping its oldest details until it fits: an object holds about 1 MiB. The counts stay."""
    run = replace(run, incidents=list(run.incidents), attempts=list(run.attempts))
    excess = len(encode_json(run)) - _MAX_JOURNAL_BYTES
    for index in range(max(len(run.incidents), len(run.attempts))):
        if excess > 0 and index < len(run.attempts) - 1:
            attempt = run.attempts[index]
            run.attempts[index] = replace(attempt, timeline=attempt.timeline[:1] + attempt.timeline[1:][-1:])
            excess -= len(encode_json(attempt)) - len(encode_json(run.attempts[index]))
        if excess > 0 and index < len(run.incidents):
            incident = run.incidents[index]
            groups = incident.groups[:3] if index == len(run.incidents) - 1 else []
            samples = {"groups": groups, "cleaned": incident.cleaned[:3], "culprits": incident.culprits[:3]}
            run.incidents[index] = replace(incident, gpus=[], log_tail="", **samples)
            excess -= len(encode_json(incident)) - len(encode_json(run.incidents[index]))
    return encode_json(run).decode()
