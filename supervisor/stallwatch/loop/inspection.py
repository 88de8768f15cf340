"""One look at a job that nobody supervises. It sends no signal and writes nothing."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from stallwatch.diagnosis.diagnose import diagnose
from stallwatch.diagnosis.scrubbing import unblamed
from stallwatch.judge.activity import Activity, compare
from stallwatch.judge.proof import find_proof, is_suspended
from stallwatch.loop.monitor import Monitor
from stallwatch.model.diagnosis import Diagnosis
from stallwatch.model.policy import Policy
from stallwatch.model.run import Attempt, Pace
from stallwatch.model.snapshot import Snapshot
from stallwatch.model.updates import Update
from stallwatch.model.waits import wait_of
from stallwatch.system.clock import REAL_CLOCK, Clock
from stallwatch.system.redaction import Redactor

State = Literal["advancing", "working", "undecided", "suspended", "stalled"]

_SPACING_SECONDS = 0.5
_MOVING_SHARE = 0.2  # of samples that are off a rank's usual stack; a poll loop is almost always found asleep
_SLEEPER_FACTOR = 3  # look this much longer: a job that sleeps may just have slow steps
_FEWEST_SAMPLES = 4


class InspectionResult(NamedTuple):
    state: State
    diagnosis: Diagnosis  # unless the job is stalled, its cause means nothing
    problems: dict[str, str]


def inspect_job(
    poll: Callable[[float], Update],
    sample: Callable[[], list[Snapshot]],
    capture: Callable[[bool, bool], list[Snapshot]],
    seconds: float,
    clock: Clock = REAL_CLOCK,
) -> InspectionResult:
    """Sample a job for some seconds through a Runtime's three methods, and say whether it is stalled."""
    monitor = Monitor(poll, None, Attempt(0, clock.unix_time()), Policy(), Pace(), clock)
    monitor.catch_up()
    log, samples, printed = monitor.log, [], 0
    advances, began = log.reading.advances, clock.now()
    while True:
        samples.append(sample())
        clock.sleep(_SPACING_SECONDS)
        monitor.poll(0.0)
        printed += sum(len(each.data) for each in monitor.update.output)
        advanced, elapsed = log.reading.advances != advances, clock.now() - began
        timeout = seconds * (_SLEEPER_FACTOR if _all_sleep(samples[-1]) else 1)
        if len(samples) > 1 and (advanced or (elapsed >= timeout and len(samples) >= _FEWEST_SAMPLES)):
            break
    activity, step = compare(samples[0], samples[-1], printed, {}), log.reading.step
    state: State
    if advanced:
        where = "" if step is None or log.step_is_doubtful else f", at {log.reading.step_name or f'step {step}'}"
        state, reason = "advancing", f"its log shows progress{where}"
    else:
        state, reason = _state_of(samples, activity, has_steps=bool(log.reading.position), seconds=elapsed)
    summary = f"The job looks healthy: {reason}." if state in ("advancing", "working") else reason
    monitor.verdict.busy_processes = activity.busy_processes
    # Native stacks hold the job still for a moment, so they are read only from a stalled one.
    evidence = monitor.evidence(capture(False, state == "stalled"), Redactor({}))
    found = diagnose(evidence)
    problems = {name: text for snapshot in evidence.snapshots for name, text in snapshot.problems.items()}
    problems.pop("gpus", None)
    if state != "stalled":
        return InspectionResult(state, replace(unblamed(found), summary=summary), problems)
    if activity.state == "frozen":
        caveat = " That wait may yet end by itself." if activity.open else ""
        found.advice = [f"{activity.reason[0].upper()}{activity.reason[1:]}.{caveat}", *found.advice]
    return InspectionResult(state, found, problems)


def _state_of(
    samples: Sequence[list[Snapshot]], activity: Activity, has_steps: bool, seconds: float
) -> tuple[State, str]:
    if is_suspended(samples[-1]):
        return "suspended", "The job is suspended; SIGCONT, or its debugger, lets it go on."
    proof = find_proof(samples[0]) and find_proof(samples[-1])
    if proof and not proof.only_if_frozen:
        return "stalled", ""
    if activity.state == "working":
        return "working", activity.reason
    if _moves(samples):
        return "working", "its ranks move through their code"
    if not has_steps and _prints(samples[0], samples[-1]):
        return "working", "it writes output, though no step could be read from that"
    if activity.state == "undecided":
        return "undecided", f"No stall can be shown: {activity.reason}, and no progress was seen in {seconds:.0f} s."
    return "stalled", ""


def _all_sleep(snapshots: Sequence[Snapshot]) -> bool:
    waits = [wait_of(rank) for snapshot in snapshots for rank in snapshot.ranks]
    return all(wait and wait.kind == "sleep" for wait in waits)


def _moves(samples: Sequence[list[Snapshot]]) -> bool:
    stacks: dict[tuple[str, int], Counter[tuple[tuple[str, int], ...]]] = {}
    for snapshot in (snapshot for sample in samples for snapshot in sample):
        for rank in snapshot.ranks:
            wait = wait_of(rank)
            # A wait that spins is found at several of its own lines.
            if rank.stack and not (wait and wait.kind in ("lock", "rendezvous")):
                place = tuple((frame.file, frame.line) for frame in rank.stack)
                stacks.setdefault((snapshot.host, rank.pid), Counter())[place] += 1
    return any(seen.total() - max(seen.values()) > max(1, _MOVING_SHARE * seen.total()) for seen in stacks.values())


def _prints(earlier: Sequence[Snapshot], later: Sequence[Snapshot]) -> bool:
    """Whether a rank's main thread has written output. A logger's thread prints in a hung job too."""

    def written(snapshots: Sequence[Snapshot]) -> int:
        return sum((rank.main_thread or rank).written_bytes for snapshot in snapshots for rank in snapshot.ranks)

    return written(later) > written(earlier)
