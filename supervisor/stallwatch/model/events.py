"""What the hook and the Python API say from inside the job."""

import msgspec
from msgspec import Struct

from stallwatch.model.snapshot import Frame, RaisedException, ScriptEnd


class Event(Struct, omit_defaults=True):
    """One datagram. Its names stay as they are: the job may run the hook of an earlier release."""

    # hello (a Python process has started), goodbye (its script has ended), optimizer, heartbeat, pause, unpause,
    # trainer, trained, resumed, not-resumed, from-scratch, saved, counted, loaded, reloaded (a save of its own),
    # mixed-up (the checkpoint is about to reach another training),
    # created, found, signalled, skipped, waited, or container (one is about to start)
    event: str
    pid: int = 0
    host: str = ""  # set by the coordinator; a process is known by both
    rank: int | None = None
    parent: int = 0  # in a hello
    step: int | None = None
    began: int = 0  # beside a count of optimizer steps: after how many the present optimizers took over from others
    how: ScriptEnd = "unknown"
    lasted_ms: int = 0  # in a goodbye
    failure: RaisedException | None = None
    name: str = ""
    directory: str | None = None
    checkpoint: str | None = None
    path: str | None = None
    reason: str = ""  # in a `saved`, its occasion
    script: str = ""  # in the hello of a script that no other Python has started: a checksum of its arguments
    target: int = 0  # the pid that a process has signalled to end
    scale: int | None = None  # the loss scale at a skipped step; `step` counts those in a row
    microseconds: list[int] = []  # since a rank's last `waited`: in all, waiting for other ranks, and in its loader
    command: list[str] = []  # of a process that saves
    frames: list[Frame] = []  # the outer end of the stack that saves or reloads, innermost first
    step_frames: list[Frame] = []  # in a `saved`: the same of a recent optimizer step


def parse_event(pid: int, message: bytes) -> Event | None:
    try:
        event = msgspec.json.decode(message, type=Event)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    event.pid = pid
    return event
