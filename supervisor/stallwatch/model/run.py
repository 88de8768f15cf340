"""The stored form of a run. Fields may be added with a default; none may change its meaning."""

from typing import Literal

from msgspec import Struct, field

from stallwatch.model.causes import FROM_STEP_0, NO_CHECKPOINT
from stallwatch.model.diagnosis import Culprit, StackGroup
from stallwatch.model.rescue import Rescue
from stallwatch.model.saves import SaveHistory
from stallwatch.model.sickness import Sickness
from stallwatch.model.snapshot import Gpu

FORMAT_VERSION = 1
GAVE_UP = 124  # the exit status

Outcome = Literal["succeeded", "failed", "gave-up", "interrupted", "running"]
Action = Literal["restart", "requeue", "stop", "finish", "notify"]


class Attempt(Struct):
    """One start of the job. Times are Unix times."""

    number: int
    started: float
    token: str = ""  # marks its processes and names its sockets
    resumed_from: str | None = None
    resumed_step: int | None = None
    environment: dict[str, str] = {}  # what rules and remedies added, redacted
    remedies: list[str] = []
    first_step_at: float | None = None
    last_progress_at: float | None = None
    ended: float | None = None
    exit_status: int | None = None
    resets: bool = False  # its step counter starts again each epoch
    step: int | None = None  # the last that was logged, and its total
    total: int | None = None
    first_epoch: int | None = None
    stride: int = 0  # the most steps from one logged step to the next
    peak_step: int = 0  # the highest that was seen
    has_unsaved_steps: bool = False  # it was training, and had made steps since its last save
    timeline: list[tuple[float, int]] = []  # (time, position), thinned as it grows
    ended_unwatched: bool = False  # so the timeline may lack its last steps
    rescue: Rescue | None = None  # the latest that was tried
    sickness: Sickness | None = None  # unless it has recovered
    rolls_back: bool = False  # the next attempt must start from before the sickness
    resume_caveats: list[str] = []  # how its training differs from one that was never stopped
    last_step_at: float | None = None  # the hook also sees the steps that are not logged
    resumed_saved_at: float | None = None  # when `resumed_from` was written
    has_loaded: bool = False  # the hook saw it take that up

    def position_by(self, time: float) -> int | None:
        """Return how far it had got at most by this time, or None if that is not known."""
        last = self.timeline[-1][1] if self.timeline and not self.ended_unwatched else None
        return next((position for when, position in self.timeline if when >= time), last)


class Moved(Struct):
    source: str
    destination: str
    reason: str = ""


class Incident(Struct):
    """One stall, crash, warning or requested capture, with what was done about it."""

    number: int
    time: float  # when it was noticed
    attempt: int
    kind: Literal["stall", "crash", "warning", "request"]  # request: a person asked for a capture
    cause: str
    summary: str
    action: Action
    evidence: str = ""  # why it was called a stall, with the numbers
    reason: str = ""  # why this action
    step: int | None = None
    total: int | None = None
    epoch: int | None = None
    first_epoch: int | None = None  # that of the run's first step
    position: int | None = None
    checkpoint_step: int | None = None  # of the newest complete checkpoint at the time
    checkpoint_time: float | None = None
    phase: str = "startup"
    exit_status: int | None = None
    quiet_seconds: float = 0.0  # from the last progress to the verdict
    culprits: list[Culprit] = []
    advice: list[str] = []
    groups: list[StackGroup] = []
    fingerprint: str | None = None
    repeats: int = 1  # failures in a row that got no further
    deterministic: bool = False
    outside: bool = False  # part of an outage
    remedy: str | None = None  # tried in the next attempt
    remedy_worked: bool | None = None
    rule: int | None = None  # the index of the policy's rule that matched
    cleaned: list[str] = []
    left_in_place: list[str] = []  # files that the job made or met, which may be in the next start's way
    moved: list[Moved] = []
    resumed_from: str | None = None
    is_handed_over: bool = True  # false if the job is not pointed at `resumed_from`
    gpus: list[Gpu] = []  # the first few
    gpu_count: int = 0
    host_count: int = 0  # of those on which the job was seen; 0 if that is not known
    log_tail: str = ""  # a few redacted lines; the capture has more
    capture: str | None = None  # its folder, relative to the state directory; old ones are pruned
    decided: Action | None = None  # set if the decision could not be carried out; `action` is what was done instead
    rescued: bool = False  # the job's state was saved before the stop
    rescue_note: str = ""  # what was saved, or why nothing was
    steps_lost: int | None = None  # completed steps that must be trained again
    seconds_saved: float = 0.0  # the training that the rescue has spared
    steps_saved: int | None = 0  # the same in steps; None if a checkpoint does not give its step
    step_name: str = ""  # such as "step 4/12 in epoch 5", where `step` does not count from the start of training
    loss_is_from_log: bool = False  # so the steps after its last line are missing from `steps_lost`
    has_uncounted_loss: bool = False  # `steps_lost` is unknown only because of how the job counts
    after_training: bool = False  # the job had finished its training, and is not started again
    after_stage: bool = False  # it is not started again because that would repeat a finished fold or stage
    step_is_doubtful: bool = False  # `step` and `total` serve to compare attempts, but may not be where it failed

    @property
    def stated_step(self) -> int | None:
        return None if self.step_is_doubtful else self.step

    @property
    def stated_total(self) -> int | None:
        return None if self.step_is_doubtful else self.total

    def drop_talk_of_restart(self) -> None:
        """Fit the advice to a job that is not started again."""
        instead = [] if self.after_training else [NO_CHECKPOINT]
        self.advice = [new for each in self.advice for new in (instead if each == FROM_STEP_0 else [each])]


class Live(Struct):
    """The running attempt's latest state, for `status`."""

    updated: float = 0.0
    step: int | None = None
    total: int | None = None
    phase: str = "startup"
    state: str = "starting"  # starting, advancing, working, undecided, frozen, suspended, paused or stopping
    quiet_seconds: float = 0.0
    deadline_seconds: float | None = None
    signal: str | None = None
    chain: str = ""  # while it is quiet: what it waits for, or does; redacted
    step_name: str = ""  # as in an incident


class Pace(Struct):
    """What the job's healthy behaviour has taught, kept across restarts."""

    longest_pause: dict[str, float] = {}  # phase -> seconds that it looked frozen and then went on
    step_seconds: float | None = None
    gap_seconds: float | None = None  # the usual time between two signs of progress
    longest_wait: float = 0.0  # the longest open wait past the deadline from which it went on
    stopped_waits: list[str] = []  # the lines at which an open wait was called a stall
    sees_optimizer: bool = False
    training_watts: dict[str, float] = {}  # by GPU


class Run(Struct):
    version: int
    command: list[str]  # redacted
    cwd: str
    host: str
    started: float
    identity: str = ""  # a digest of the folder and the command
    mode: str = "enforce"
    outcome: Outcome = "running"
    ended: float | None = None
    exit_status: int | None = None
    summary: str = ""  # one sentence on how it ended
    supervisor_pid: int | None = None
    attempt_count: int = 0
    incident_count: int = 0
    attempts: list[Attempt] = []  # the newest; the counts above cover all
    incidents: list[Incident] = []
    restarts: list[float] = []  # times, within the last 24 hours
    cleaned_at_start: list[str] = []
    remedies: dict[str, dict[str, str]] = {}  # those tried, each with what it adds to the environment, redacted
    checkpoint_dirs: list[str] = []
    inventoried_dirs: list[str] = []  # those that were listed before the first attempt
    earlier_checkpoints: dict[str, float] = {}  # what was in them, each with its file time
    rejected_checkpoints: list[str] = []  # looked complete, but must not be resumed from
    saves: SaveHistory = field(default_factory=SaveHistory)
    pace: Pace = field(default_factory=Pace)
    live: Live = field(default_factory=Live)
    versions: dict[str, str] = {}
    lineage: str = ""  # like `identity`, and the same in each Slurm job that runs the command
    inputs: dict[str, str] | None = None  # digests of the job's files and variables; None if they are not known
    name: str = ""  # for people
    continue_command: str = ""  # redacted; empty if a person cannot type one
    forgiven_incidents: int = 0  # so many came before the last --continue, and count towards no limit
    was_refused: bool = False  # the latest start did not start the job; the outcome is `interrupted`, so it stays open

    @property
    def is_open(self) -> bool:
        """Whether the next start may go on with it. A give-up leaves it open if the job could not be ended."""
        unended = bool(self.attempts and self.attempts[-1].token and self.attempts[-1].ended is None)
        return self.outcome in ("running", "interrupted") or unended

    @property
    def sickness(self) -> Sickness | None:
        return self.attempts[-1].sickness if self.attempts else None

    @property
    def has_trained(self) -> bool:
        return bool(self.saves.written) or any(each.first_step_at or each.resumed_from for each in self.attempts)
