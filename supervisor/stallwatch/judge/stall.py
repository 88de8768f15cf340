"""Decides whether an attempt is stalled: evidence, the policy and the time in, a verdict out."""

from collections import deque
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stallwatch.judge.activity import Activity, activity_in, name_of, rank_blocked_on_storage
from stallwatch.judge.doubt import SignChecker
from stallwatch.judge.interval import JobInterval
from stallwatch.judge.pace import MARGIN, OPEN_WAIT_FACTOR, PaceLearner, deadline_for, open_limit_for
from stallwatch.judge.proof import Proof, find_proof, is_suspended, launcher_is_restarting
from stallwatch.judge.work import RepeatFinder
from stallwatch.model.policy import Stall
from stallwatch.model.progress import ProgressState
from stallwatch.model.run import Pace
from stallwatch.model.snapshot import Process, ProcessId, Snapshot
from stallwatch.system.durations import format_duration

LONGEST_TICK = 2.5  # a longer silence of our own means that we were suspended, probably with the job
PROOF_SECONDS = 3.0  # a launcher gets this long to notice for itself
_SAMPLE_SECONDS = 1.0
_WINDOW_SECONDS = 10.0
_FRESH_SECONDS = 1.5
_MAX_PLACES = 64


class Observation(Struct):
    """What is known of the attempt at one tick."""

    now: float  # monotonic
    reading: ProgressState = ProgressState()
    stepped: bool = False
    saves: int = 0
    output_bytes: int = 0
    generation: int = 0
    held: bool = False  # paused by a person or by the job, or blocked on the reader of its output
    sample: list[Snapshot] | None = None
    meant_to_wait: float = 0.0  # seconds, since the last observation
    rescuable: bool = False  # its state can be saved before a stop, so a wrong one would lose no work


class Notice(NamedTuple):
    """Something amiss with a job that is left running."""

    cause: str
    sentence: str


class Verdict(Struct):
    """The judge's answer to one observation."""

    state: Literal["starting", "advancing", "working", "undecided", "frozen", "suspended", "paused"]
    quiet_seconds: float
    deadline_seconds: float
    stall: str | None = None  # the evidence; given once for each stall
    notice: Notice | None = None
    busy_processes: tuple[ProcessId, ...] = ()
    sample_every: float | None = None  # None: no sample is wanted
    chain: str = ""  # while it is quiet: what it waits for, or does
    limit_seconds: float | None = None  # set if another limit than the deadline applies to what it does now
    open_wait: bool = False  # the stall is of a wait that might yet have ended


class _TimedSample(NamedTuple):
    at: float
    snapshots: list[Snapshot]
    output_bytes: int


class Judge:
    """Finds the stalls of one attempt. Its clock runs only while the job is free to make progress."""

    def __init__(self, stall: Stall, pace: Pace) -> None:
        self._stall, self._pace, self._learner = stall, pace, PaceLearner(pace)
        self._last: Observation | None = None
        self._clock = 0.0
        self._progress_at = self._working_at = self._active_at = self._open_at = self._blind_at = 0.0
        self._saved_at: float | None = None
        self._phase = "startup"
        self._relaunched = False
        self._samples: deque[_TimedSample] = deque()
        self._activity: Activity | None = None
        self._proof: tuple[Proof, float] | None = None
        self._suspended = False
        self._announced: set[str] = set()
        self._repeats, self._signs = RepeatFinder(), SignChecker()
        self._repeating = False  # in this quiet spell
        self._on_storage: Process | None = None
        self._places: dict[str, None] = {}  # where it has been seen in an open wait, in this quiet spell
        self._longest_wait = 0.0  # it is learned only once progress shows that it was healthy
        self._stopped_before = set(pace.stopped_waits)  # in earlier attempts

    @property
    def unsaved_seconds(self) -> float:
        return 0.0 if self._saved_at is None else max(0.0, self._progress_at - self._saved_at)

    @property
    def seconds_of_false_signs(self) -> float:
        """How long a bystander alone has given signs of progress, if that has made a stall; else 0."""
        return self._clock - self._signs.since if self._evidence_against_signs() else 0.0

    def observe(self, seen: Observation) -> Verdict:
        last, self._last = self._last or Observation(seen.now), seen
        elapsed = seen.now - last.now
        if not 0 <= elapsed <= max(LONGEST_TICK, seen.meant_to_wait + 1) or seen.held:
            self._forget_samples()
            self._signs.trust(self._clock)
        elif not self._suspended:
            self._clock += elapsed
        if seen.generation != last.generation:
            self._relaunched = True
            self._signs.trust(self._clock)
            self._restart_clock()
        if seen.reading.advances != last.reading.advances:
            self._note_progress(seen, last)
        elif seen.sample is not None and not seen.held:
            self._note_sample(_TimedSample(self._clock, seen.sample, seen.output_bytes))
        if seen.sample and self._signs.doubted and self._signs.wants_sample(self._clock, self._limit_for_signs()):
            self._signs.note_sample(self._clock, seen.sample, seen.reading.signal)
        if seen.reading.phase != "startup" and self._phase == "startup":
            self._restart_clock()  # a bar at 0/N moves no counter, but the shorter deadline runs from here
        self._phase = seen.reading.phase
        if seen.saves != last.saves or (self._saved_at is None and self._phase != "startup"):
            self._saved_at = self._clock
        return self._verdict(seen)

    def is_overtaken(self, reading: ProgressState) -> bool:
        """Whether the job has made progress since the latest verdict. A bystander goes on giving its signs."""
        before = self._last.reading if self._last else ProgressState()
        if self._evidence_against_signs():
            return self._signs.vouches(reading, before)
        return reading.advances != before.advances

    def withdraw_verdict(self) -> None:
        """Allow the present stall to be declared again, since no incident came of it."""
        self._announced.discard("stall")

    def _note_progress(self, seen: Observation, last: Observation) -> None:
        phase = "startup" if self._relaunched else self._phase
        self._note_pause(phase, self._clock - max(self._active_at, self._blind_at))
        self._pace.longest_wait = max(self._pace.longest_wait, self._longest_wait)
        self._signs.note_progress(self._clock, seen.reading, last.reading, seen.saves - last.saves)
        if phase != "startup":
            self._learner.progressed_after(self._clock - self._progress_at)
        if seen.reading.position is not None and seen.reading.position != last.reading.position:
            self._learner.reached(seen.reading.position, self._clock)
        self._relaunched &= seen.reading.step_advances == last.reading.step_advances
        self._restart_clock()

    def _note_pause(self, phase: str, seconds: float) -> None:
        """An open wait past the deadline teaches the limit for its own kind, so that it delays no deadlock."""
        if phase != "startup" and self._open_at > self._active_at and seconds > self._deadline()[0]:
            self._longest_wait = max(self._longest_wait, round(seconds, 2))
        else:
            self._learner.paused_for(phase, seconds)

    def _restart_clock(self) -> None:
        self._progress_at = self._working_at = self._active_at = self._open_at = self._clock
        self._suspended, self._repeats, self._places = False, RepeatFinder(), {}
        self._repeating = False
        self._announced -= {"stall", "long", "wait"}
        self._forget_samples()

    def _forget_samples(self) -> None:
        self._samples.clear()
        self._activity = self._proof = self._on_storage = None

    def _note_sample(self, sample: _TimedSample) -> None:
        was_suspended, self._suspended = self._suspended, is_suspended(sample.snapshots)
        if self._suspended or was_suspended:
            # It was stopped some time before we saw it, and it needs time to get going again.
            self._active_at = self._open_at = self._clock
            self._signs.trust(self._clock)
            self._forget_samples()
            return
        window = min(_WINDOW_SECONDS, max(self._deadline()[0], self._open_limit()[0]) / 3)
        while len(self._samples) > 1 and self._samples[1].at <= sample.at - window:
            self._samples.popleft()
        if self._samples:
            self._note_activity(self._compare(sample), any(each.silent_ranks is not None for each in sample.snapshots))
        self._samples.append(sample)
        proof = find_proof(sample.snapshots, self._clock - self._progress_at)
        self._proof = proof and (proof, self._proof[1] if self._proof else self._clock)

    def _compare(self, sample: _TimedSample) -> Activity:
        """The latest interval tells when activity ended; the window keeps a poll's blips from counting."""
        latest, oldest, watts = self._samples[-1], self._samples[0], self._pace.training_watts
        interval = JobInterval(latest.snapshots, sample.snapshots, watts, self._open_limit()[0])
        repeats, self._on_storage = self._repeats.find(interval), rank_blocked_on_storage(interval)
        found = activity_in(interval, sample.output_bytes - latest.output_bytes, repeats)
        if len(self._places) < _MAX_PLACES:
            self._places |= dict.fromkeys(found.places)
        if (patience := self._open_limit()[0]) > interval.patience:  # a sleep that was too long may now be short enough
            interval.patience = patience
            found = activity_in(interval, sample.output_bytes - latest.output_bytes, repeats)
        if found.state == "frozen" or oldest is latest:
            return found
        window = JobInterval(oldest.snapshots, sample.snapshots, watts, patience)
        lasting = activity_in(window, sample.output_bytes - oldest.output_bytes, repeats)
        if lasting.state == "frozen" and not lasting.open:  # whatever has just stirred may end the wait
            lasting = replace(lasting, open=True)
        return min(found, lasting, key=lambda activity: activity.liveliness)

    def _note_activity(self, activity: Activity, has_silent_node: bool) -> None:
        if activity.blind:  # whether this time counts depends on whether the node comes back
            self._activity, self._blind_at = activity, self._clock
            return
        if not has_silent_node:
            self._active_at, self._open_at = max(self._active_at, self._blind_at), max(self._open_at, self._blind_at)
        if activity.state != "frozen":
            if self._phase != "startup" and not self._relaunched:
                self._note_pause(self._phase, self._samples[-1].at - self._active_at)
            self._active_at, self._places = self._clock, {}
        if activity.state == "working":
            self._working_at = self._clock
        if activity.liveliness:
            self._open_at = self._clock
        self._activity, self._repeating = activity, self._repeating or activity.repeating

    def _deadline(self) -> tuple[float, str]:
        at_risk = 0.0 if self._last and self._last.rescuable else self.unsaved_seconds
        deadline = deadline_for(self._stall, self._pace, self._phase, at_risk)
        snapshots = self._samples[-1].snapshots if self._samples else []
        if (self._relaunched or launcher_is_restarting(snapshots)) and self._stall.startup > deadline[0]:
            why = (
                "its new processes have made no step" if self._relaunched else "a rank has ended, and another may start"
            )
            deadline = (self._stall.startup, f"stall.startup, since {why}")
        if self._stall.storage > deadline[0] and (rank := self._on_storage):
            deadline = (
                self._stall.storage,
                f"stall.storage, since {name_of(rank)} is blocked on a checkpoint's storage",
            )
        return deadline

    def _open_limit(self) -> tuple[float, str]:
        deadline = self._deadline()
        is_grace = deadline[1].startswith(("stall.startup", "stall.storage"))
        limit, source = open_limit_for(self._stall, self._pace, deadline, is_grace)
        if self._repeating and self._stall.outside is None and limit < (longer := self._limit_in_doubt()):
            limit, source = longer, f"{OPEN_WAIT_FACTOR} times stall.after, since its work repeats itself"
        if self._stopped_before.isdisjoint(self._places):
            return limit, source
        return MARGIN * limit, f"{MARGIN} times {source}, since it was stopped in this wait before"

    def _limit_for_signs(self) -> float:
        return max(self._open_limit()[0], self._limit_in_doubt())

    def _limit_in_doubt(self) -> float:
        """The least time for a job that shows life, which stall.after by itself does not shorten."""
        return OPEN_WAIT_FACTOR * (self._stall.after or self._stall.min)

    def _busy_limit(self) -> float:
        return max(self._stall.busy, MARGIN * (self._pace.gap_seconds or 0.0))

    def _verdict(self, seen: Observation) -> Verdict:
        quiet, deadline = self._clock - self._progress_at, self._deadline()[0]
        verdict = Verdict("starting" if self._phase == "startup" else "advancing", quiet, deadline)
        if seen.held:
            verdict.state = "paused"
            return verdict
        doubted = self._signs.doubted and self._signs.wants_sample(self._clock, self._limit_for_signs())
        if quiet >= min(2 * _SAMPLE_SECONDS, deadline / 4) or self._suspended or doubted:
            verdict.sample_every = max(0.2, min(_SAMPLE_SECONDS, deadline / 4))
        evidence = self._evidence_against_signs() if seen.sample and self._signs.parked else None
        if self._suspended:
            verdict.state = "suspended"
        elif activity := self._activity:
            verdict.state, verdict.chain = activity.state, activity.reason
            verdict.busy_processes = activity.busy_processes
            if activity.open or activity.state == "undecided":
                verdict.limit_seconds = self._open_limit()[0] if activity.open else self._busy_limit()
            if self._clock - self._samples[-1].at <= _FRESH_SECONDS:
                evidence = self._evidence(seen, activity) or evidence
        verdict.stall = self._once("stall", evidence)
        if verdict.stall and self._activity and self._activity.places and not (self._proof or self._signs.parked):
            verdict.open_wait = True
            self._pace.stopped_waits = list(dict.fromkeys([*self._pace.stopped_waits, *self._places]))[-_MAX_PLACES:]
        verdict.notice = None if verdict.stall else self._notice(quiet)
        return verdict

    def _evidence(self, seen: Observation, activity: Activity) -> str | None:
        quiet = f"no progress for {format_duration(self._clock - self._progress_at)}"
        closed, frozen, idle = (self._clock - since for since in (self._open_at, self._active_at, self._working_at))
        if self._proof:
            proof, since = self._proof
            if min(self._samples[-1].at - since, closed if proof.only_if_frozen else idle) >= PROOF_SECONDS:
                return f"{quiet}, and {proof.sentence}"
        deadline, limit = self._deadline(), self._open_limit()
        if activity.state == "frozen":
            if not activity.open and closed >= deadline[0]:
                return f"{quiet}: {activity.reason}; the deadline is {format_duration(deadline[0])} ({deadline[1]})"
            if frozen >= (limit[0] if activity.open else max(limit[0], deadline[0])):
                which = "the deadline" if limit == deadline else "the limit for an open wait"
                return f"{quiet}: {activity.reason}; {which} is {format_duration(limit[0])} ({limit[1]})"
        if activity.state == "undecided" and seen.stepped and idle >= self._busy_limit():
            return f"{quiet}: {activity.reason}; the limit is {format_duration(self._busy_limit())} (stall.busy)"
        return None

    def _evidence_against_signs(self) -> str | None:
        parked, limit = self._signs.parked, self._limit_for_signs()
        if parked is None or self._clock - self._signs.since < limit:
            return None
        return (
            f"no step for {format_duration(self._clock - self._signs.since)}, and the other signs of progress are a "
            f"bystander's: {parked.reason}; the limit is {format_duration(limit)} (stall.outside)"
        )

    def _notice(self, quiet: float) -> Notice | None:
        if sentence := self._learner.slowdown(self._clock, MARGIN * (self._stall.after or self._stall.min)):
            return Notice("slowdown", sentence)
        activity = self._activity
        if activity and activity.state != "frozen" and quiet >= self._stall.report_after:
            sentence = self._once("long", f"no progress for {format_duration(quiet)}, but {activity.reason}")
            return Notice("unknown", sentence) if sentence else None
        # A wait of a length that has ended well before is no news.
        news = max(self._deadline()[0], 2 * self._pace.longest_wait)
        if activity and activity.open and news <= self._clock - self._active_at < (limit := self._open_limit())[0]:
            sentence = f"no progress for {format_duration(quiet)}: {activity.reason}; that wait may yet end, "
            sentence = self._once("wait", f"{sentence}so it is given {format_duration(limit[0])} ({limit[1]})")
            return Notice("unknown", sentence) if sentence else None
        return None

    def _once(self, topic: str, sentence: str | None) -> str | None:
        if sentence is None or topic in self._announced:
            return None
        self._announced.add(topic)
        return sentence
