"""Where a run's time went. Every second is counted once, but for those between a stop and a `--continue`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

from stallwatch.model.run import Attempt, Incident, Run

Use = Literal["training", "starting", "noticing", "restarting", "replaying", "afterwards"]
USES: tuple[Use, ...] = get_args(Use)
LOSSES: tuple[Use, ...] = ("noticing", "restarting", "replaying", "afterwards")
_LOG_LAG_SECONDS = 0.5  # a step may be logged just after its save


class Span(NamedTuple):
    """A period of the run that went to one use."""

    use: Use
    start: float
    end: float


class Account(NamedTuple):
    """A run's time, split by use."""

    spans: list[Span]
    seconds: dict[Use, float]
    goodput: float | None  # the share spent on new steps; None when no step was ever read

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def lost(self) -> float:
        return sum(self.seconds[use] for use in LOSSES)


def last_seen(run: Run) -> float:
    """Return when the run ended or, if that was not recorded, the latest time that was."""
    if run.ended is not None:
        return run.ended
    times = [run.started, run.live.updated, *(incident.time for incident in run.incidents[-1:])]
    for attempt in run.attempts[-1:]:
        times += [attempt.started, attempt.last_progress_at or 0.0, attempt.ended or 0.0]
    return max(times)


def account_for(run: Run) -> Account:
    """Split by use the time of the attempts that the journal still holds."""
    attempts = list(run.attempts)
    failures = {incident.attempt: incident for incident in run.incidents if incident.kind in ("stall", "crash")}
    ends = [*(attempt.started for attempt in attempts[1:]), last_seen(run)]
    spans: list[Span] = []
    clock = attempts[0].started if attempts else run.started
    for index, (attempt, end) in enumerate(zip(attempts, ends, strict=False)):
        failure, is_last, clock = failures.get(attempt.number), attempt is attempts[-1], max(clock, attempt.started)
        if failure and failure.action == "stop" and attempt.ended:
            end, is_last = min(end, attempt.ended), True
        caught_up = _caught_up_at(attempt, attempts[:index], has_saved=bool(run.saves.written))
        for use, until in _periods(attempt, failure, caught_up, end, is_last):
            until = min(until, end)
            if until > clock:  # also when the wall clock was set back
                spans.append(Span(use, clock, until))
                clock = until
    seconds = {use: sum((span.end - span.start for span in spans if span.use == use), 0.0) for use in USES}
    stepped = any(attempt.first_step_at is not None for attempt in attempts)
    return Account(spans, seconds, seconds["training"] / sum(seconds.values()) if stepped and spans else None)


def _periods(
    attempt: Attempt, failure: Incident | None, caught_up: float, end: float, last: bool
) -> list[tuple[Use, float]]:
    """List each use of an attempt's time, in order, with the moment at which it ends."""
    progressed = attempt.last_progress_at or attempt.started
    if failure and failure.action == "notify" and failure.time < progressed:
        failure = None  # only reported, and the job went on
    noticed = failure.time if failure else attempt.ended or end
    if failure and failure.kind == "stall" and failure.quiet_seconds:
        worked = failure.time - failure.quiet_seconds
    elif failure and failure.kind == "crash" and (attempt.first_step_at is None or failure.after_training):
        worked = noticed  # it was starting, or at what follows its training, until it crashed
    else:
        worked = min(progressed, noticed) if failure else noticed
    began = worked if attempt.first_step_at is None else min(attempt.first_step_at, worked)
    periods: list[tuple[Use, float]] = [("restarting" if attempt.number else "starting", began)]
    periods.append(("replaying", min(caught_up, worked)))
    if not last:
        return [*periods, ("training", worked), ("noticing", noticed), ("restarting", end)]
    if failure:
        rest: Use = "restarting" if failure.action in ("restart", "requeue") else "afterwards"
        return [*periods, ("training", worked), ("noticing", noticed), (rest, end)]
    return [*periods, ("training", worked), (periods[0][0] if attempt.first_step_at is None else "training", end)]


def _caught_up_at(attempt: Attempt, earlier: Sequence[Attempt], has_saved: bool) -> float:
    """Estimate when an attempt had got as far as the earlier ones. Each measure can miss work, so the later counts."""
    if attempt.first_step_at is None:
        return 0.0
    # Without a checkpoint, a job that saves or logs may have resumed by itself.
    since = attempt.resumed_saved_at or (None if has_saved or attempt.timeline else 0.0)
    unsaved = [_trained_since(since, each, attempt.resumed_step) for each in earlier if since is not None]
    by_time = min(attempt.first_step_at + max(unsaved, default=0.0), attempt.last_step_at or 0.0)
    reached = [each.timeline[-1][1] for each in earlier if _count_alike(attempt, each, earlier)]
    by_count = _time_of(max(reached), attempt.timeline) if reached else 0.0
    return max(by_time, min(by_count, attempt.last_step_at or by_count))


def _trained_since(saved_at: float, attempt: Attempt, saved_step: int | None) -> float:
    if attempt.first_step_at is None or attempt.last_step_at is None or attempt.ended_unwatched:
        return 0.0
    seconds = max(0.0, attempt.last_step_at - max(saved_at, attempt.first_step_at))
    is_saved = saved_step is not None and saved_step == attempt.step
    return 0.0 if is_saved and seconds < _LOG_LAG_SECONDS else seconds


def _count_alike(attempt: Attempt, other: Attempt, earlier: Sequence[Attempt]) -> bool:
    """Whether two attempts' positions can be compared. Some jobs resume, and count their steps from the start."""
    # Passes with no epoch are counted from the attempt's start, and a restart may skip some.
    if not (attempt.timeline and other.timeline) or (other.resets and other.first_epoch is None):
        return False
    first = next(each.timeline[0][1] for each in earlier if each.timeline)
    # After an earlier stage, a position includes that stage's steps.
    is_other_count = attempt.timeline[0][1] <= 2 * first + 1 or attempt.resets != other.resets
    return not (attempt.has_loaded and is_other_count)


def _time_of(position: int, timeline: list[tuple[float, int]]) -> float:
    """Interpolate when a position was reached. Infinite if it never was."""
    if timeline and timeline[0][1] >= position:
        return 0.0
    for (before, low), (after, high) in pairwise(timeline):
        if low < position <= high:
            return before + (after - before) * (position - low) / (high - low)
    return float("inf")
