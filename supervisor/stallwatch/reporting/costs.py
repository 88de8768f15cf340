"""What each failure of a run cost, and what a rescue spared."""

from typing import NamedTuple

from stallwatch.model.run import Incident, Run
from stallwatch.reporting.accounting import LOSSES, account_for


class Cost(NamedTuple):
    incident: Incident
    seconds_lost: float  # noticing it, and what came after


def costs_of(run: Run) -> list[Cost]:
    """Share a run's lost time out among its stalls and crashes."""
    failures = [incident for incident in run.incidents if incident.kind in ("stall", "crash")]
    lost, at = [0.0] * len(failures), 0
    for span in account_for(run).spans if failures else ():
        # Noticing begins before its incident, and the other losses after theirs.
        if span.use == "noticing":
            while at + 1 < len(failures) and failures[at].time < span.start:
                at += 1
        else:
            while at + 1 < len(failures) and failures[at + 1].time <= span.start:
                at += 1
        lost[at] += (span.end - span.start) * (span.use in LOSSES)
    return list(map(Cost, failures, lost))


def gpus_of(run: Run) -> int:
    """Count the job's GPUs, or return 0 if none was seen."""
    return max([len(run.pace.training_watts), *(max(each.gpu_count, len(each.gpus)) for each in run.incidents)])
