"""What a run remembers of its saves: who wrote where, and which checkpoint must not be lost."""

from msgspec import Struct


class WrittenPath(Struct, omit_defaults=True):
    """A path that the job wrote, or said that it wrote. `#` stands for a number that changes from save to save."""

    pattern: str
    attempt: int = 0  # the latest to write it
    stage: int | None = None  # which command of a shell string wrote it
    script: str = ""  # the signature of the outermost Python command above the writer
    hooked: bool = False  # the hook saw it coming, and so will see an overwrite coming
    is_directory: bool = False  # the saves directly in it are the job's
    occasion: str = ""  # "best": it is saved when a score improves. "failure": only in the handler of an error


class ProtectedCheckpoint(Struct):
    """The checkpoint that an attempt was started over. It stays the choice until a newer one is complete."""

    path: str
    step: int | None
    step_is_exact: bool
    saved_until: float  # what is not newer than this, by the file system's clock, was there already
    has_optimizer: bool = False
    position: int | None = None  # on the job's own counter
    trained_seconds: float | None = None  # at most, up to this checkpoint
    loaded: bool = False  # the latest attempt is known to have read it


class FinishedTraining(Struct):
    """The last saves of a fold or a stage that the job has gone on from."""

    paths: list[str]
    step: int | None
    step_is_exact: bool
    saved_until: float


class SaveHistory(Struct, omit_defaults=True):
    """Empty in the journal of an earlier release."""

    key: str = ""  # names the run's stores
    written: list[WrittenPath] = []  # the latest last
    has_hook: bool = False  # the hook runs in the job, so a save that it did not report is somebody else's
    sees_first_rank: bool = False  # the hook has seen it train, and it is the rank that saves
    mounts: dict[str, str] = {}  # the job's mount points, each with its path here, or "" if it has none
    resumes: bool = False  # the job has been seen to read a checkpoint: its own, or the last run's
    reads_variable: bool = False  # its code spells $STALLWATCH_CHECKPOINT
    follows_training: bool = False  # the process that saved last had finished another training before
    continues_earlier: bool = False  # it was the last run's, which the job found by itself
    over_quota: bool = False  # a write failed for a quota, which free space does not show, so nothing more is kept
    counters: list[str] = []  # files such as iter.txt that the job has written
    earlier_trainings: list[str] = []  # the folds or stages before the latest, which a restart may repeat
    earlier_scripts: list[str] = []  # the checksums of those that ended well before the latest writer began
    finished: dict[str, FinishedTraining] = {}  # of those
    best_scores: dict[str, dict[str, float]] = {}  # by a kept best model's slot: what the checkpoint said of it
    protected: ProtectedCheckpoint | None = None
