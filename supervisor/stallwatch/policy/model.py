"""The settings and their defaults. Durations are seconds."""

from typing import Literal

from msgspec import Struct


class Stall(Struct, frozen=True):
    after: float | None = None  # None is `auto`
    min: float = 60.0
    startup: float = 300.0
    busy: float = 6 * 3600.0
    storage: float = 1800.0  # a rank is blocked on storage in a checkpoint's read or write
    report_after: float = 1800.0  # a job that works with no progress is reported, once


class Progress(Struct, frozen=True):
    patterns: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


class Checkpoints(Struct, frozen=True):
    dir: str = "auto"
    resume_args: tuple[str, ...] = ()
    adopt: bool = False
    auto_resume: bool = True  # the hook hands the checkpoint to known trainers
    verify_resume: bool = True  # stop a restarted job that begins again from step 0
    checksums: bool = False
    glob: str | None = None  # checkpoints of a layout that stallwatch does not know
    marker: str | None = None  # the file that such a checkpoint gets last
    command: tuple[str, ...] = ()  # exits 0 if {checkpoint} is whole


class Restart(Struct, frozen=True):
    max: int = 10
    same_step: int = 3
    grace: float = 10.0
    shutdown: float = 300.0
    backoff: float = 1.0  # before the restart after a crash; doubles with each failure in a row
    replay: float = 1800.0  # a failure that will recur is not replayed for longer than this


class Cleanup(Struct, frozen=True):
    shm: bool = True
    locks: bool = True
    lock_files: tuple[str, ...] = ()  # more lock files or globs
    files: tuple[str, ...] = ()  # any other files or globs to remove when nobody holds them


class When(Struct, frozen=True):
    """Every condition that is given must hold. In a file, a tuple may be written as its one value."""

    cause: tuple[str, ...] = ()
    exit_status: tuple[int, ...] = ()
    log: str | None = None  # a regular expression, searched in the log's tail
    phase: tuple[str, ...] = ()
    repeats: int = 1  # at least this many failures in a row with this cause


class Rule(Struct, frozen=True):
    do: Literal["restart", "rollback", "run", "requeue", "notify", "stop"]
    when: When = When()
    env: dict[str, str] = {}
    command: tuple[str, ...] = ()  # for `run`: after the stop; the job restarts if it exits 0
    timeout: float = 300.0  # for the command


class Metrics(Struct, frozen=True):
    port: int | None = None
    address: str = "127.0.0.1"


class Policy(Struct, frozen=True):
    version: int = 1
    mode: Literal["enforce", "observe"] = "enforce"
    hook: bool = True
    stall: Stall = Stall()
    progress: Progress = Progress()
    checkpoints: Checkpoints = Checkpoints()
    restart: Restart = Restart()
    cleanup: Cleanup = Cleanup()
    rules: tuple[Rule, ...] = ()
    notify: tuple[str, ...] = ()
    metrics: Metrics = Metrics()
    log_format: Literal["text", "json"] = "text"
