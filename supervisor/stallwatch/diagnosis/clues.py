"""Turns a log into its clues: the lines and exceptions that show a failure, in order."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stallwatch.diagnosis.frames import loads_checkpoint, reads_input, saves
from stallwatch.diagnosis.signatures import HARMLESS, SIGNATURES, SUSPECT, VERDICTS, WARNING, Signature, Weight
from stallwatch.diagnosis.tracebacks import Traceback, TracebackReader, rank_of
from stallwatch.diagnosis.waits import wait_in
from stallwatch.probes.snapshot import Frame

LONGEST_LINE = 1200
STEPS_THAT_OUTLIVE = 3  # a rank or two may still log a step after another has died
NAN_STREAK = 3

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,20}[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f]")
_BAR = re.compile(r"^.{0,200}?\d+/\d+ \[[\d:]+<[^\]]{0,200}\]")
_STEP = re.compile(r"\d/\d+ \[\d|\b(?:step|iter|iteration|batch)\W{1,9}\d|loss\W{1,4}\d")
_LOSS = re.compile(r"loss\W{1,4}(nan|inf\b|\d)")
_NAMED_RANK = re.compile(r"\b(?:global )?rank[ :=]{0,8}(\d{1,7})\b|local_rank: (\d{1,7})|\btask (\d{1,7}):")
_LOAD_CALL = re.compile(r"\b(?:torch|dcp)\.load\(|load_(?:state|checkpoint|ckpt)\w*\(|\.restore\(")
_CUT_SHORT = re.compile(r"EOFError|Unpickling|JSONDecode|BadZipFile|Unpack|ExtraData|Errno 22|[Ii]ncomplete input")
_NOT_A_FAULT = re.compile(r"(?:^|\.)(?:Empty|SystemExit|CancelledError|ConnectionResetError)$")
_IN_WAIT = {"lock": "stale-lock", "rendezvous": "rendezvous"}


@dataclass
class Clue:
    cause: str
    weight: Weight
    text: str
    rank: int | None = None
    frames: list[Frame] = field(default_factory=list)  # innermost first
    chain: int | None = None
    generic: bool = False  # an exception that no signature knows
    steps_before: int = 0
    outlived: bool = False  # training went on after it


def clues_in(text: str) -> list[Clue]:
    reader = TracebackReader()
    clues: list[Clue] = []
    known: dict[str, Signature | None] = {}
    steps = nans = 0
    last_step = last_nan = ""
    for line in _lines(text):
        inside, ended = reader.read(line)
        if inside:
            continue
        lowered = line.lower()
        if lowered not in known:
            known[lowered] = _signature(lowered, bool(ended and ended.frames))
        signature = known[lowered]
        if clue := _from_traceback(ended, signature) if ended else _from_line(line, signature):
            if not clue.frames and clue.cause not in VERDICTS and WARNING.search(lowered):
                clue.weight = Weight.HINT if clue.weight > Weight.HINT else clue.weight
            clue.steps_before = steps
            clues.append(clue)
            continue
        if loss := _LOSS.search(lowered):
            nans, last_nan = (0, "") if loss[1].isdigit() else (nans + 1, line)
        if not nans and line != last_step and _STEP.search(lowered):
            steps, last_step = steps + 1, line
    for clue in clues:
        clue.outlived = steps - clue.steps_before >= STEPS_THAT_OUTLIVE
    if nans >= NAN_STREAK:
        clues.append(Clue("nan-loss", Weight.SYMPTOM, last_nan))
    return clues


def clue_of(kind: str, message: str, frames: Sequence[Frame], rank: int | None) -> Clue:
    """The clue in an exception that was seen inside a process."""
    ended = Traceback(rank, 0, frames=list(reversed(frames)), type=kind, message=message[:LONGEST_LINE])
    return _from_traceback(ended, _signature(f"{kind}: {ended.message}".lower(), raised=True))


def while_loading(frames: Sequence[Frame]) -> bool:
    called = any(_LOAD_CALL.search(frame.source) for frame in frames)
    return loads_checkpoint(frames) or (called and not reads_input(frames) and not saves(frames))


def _lines(text: str) -> Iterator[str]:
    for line in _ESCAPE.sub("", text).splitlines():
        if len(line) > LONGEST_LINE:
            line = f"{line[: LONGEST_LINE // 2]} ... {line[-LONGEST_LINE // 2 :]}"
        # A bar ends with no newline, so the next message is glued to it.
        if "<" in line and (bar := _BAR.match(line)):
            yield bar[0]
            line = line[bar.end() :]
        if line.strip():
            yield line.rstrip()


def _signature(lowered: str, raised: bool) -> Signature | None:
    if not SUSPECT.search(lowered) or (not raised and HARMLESS.search(lowered)):
        return None
    return next((signature for signature in SIGNATURES if signature.pattern.search(lowered)), None)


def _from_line(line: str, signature: Signature | None) -> Clue | None:
    if not signature:
        return None
    rank = rank_of(line)
    if rank is None and (named := _NAMED_RANK.search(line.lower())):
        rank = int(named[named.lastindex or 0])
    return Clue(signature.cause, signature.weight, line.strip(), rank)


def _from_traceback(ended: Traceback, signature: Signature | None) -> Clue:
    frames = ended.frames[::-1]
    text = f"{ended.type}: {ended.message}" if ended.message else ended.type
    clue = Clue("user-error", Weight.ROOT, text, ended.rank, frames, ended.chain)
    wait = wait_in(frames)
    gave_up = bool(re.search("Interrupt|Timeout|Signal", ended.type))
    if signature and signature.weight == Weight.ROOT:
        clue.cause = signature.cause
        if clue.cause == "disk-full" and any(re.search(r"shared_memory|synchronize\.py", f.file) for f in frames):
            clue.cause = "shm-full"
        elif clue.cause == "torn-checkpoint" and reads_input(frames):
            clue.cause = "user-error"
    elif wait and wait.name == "SharedBarrier" and gave_up:
        clue.cause = "stale-shm"
    elif wait and wait.kind in _IN_WAIT and (gave_up or (signature and wait.kind == "rendezvous")):
        clue.cause, clue.weight = _IN_WAIT[wait.kind], Weight.SYMPTOM
    elif signature:
        clue.cause, clue.weight = signature.cause, signature.weight
        if clue.cause == "dead-rank" and any(re.search(r"/(?:urllib3?|http\w*|requests)/", f.file) for f in frames):
            clue.cause, clue.weight = "network", Weight.SYMPTOM
    elif _CUT_SHORT.search(text) and while_loading(frames):
        clue.cause = "torn-checkpoint"
    elif ended.type == "EOFError" and wait and wait.kind == "stdin":
        clue.cause = "waiting-for-input"
    elif "DataLoader timed out" in text:
        clue.cause = "input-stall"
    elif _NOT_A_FAULT.search(ended.type):
        clue.cause, clue.weight = "unknown", Weight.EXIT
    elif ended.type.endswith(("ConnectionError", "gaierror", "URLError")):
        clue.cause, clue.weight = "network", Weight.SYMPTOM
    else:
        clue.generic = True
        if not frames:
            clue.weight = Weight.HINT if ended.type in ("Error", "Exception") else Weight.SYMPTOM
    if not ended.fatal and clue.weight > Weight.HINT:
        clue.weight = Weight.HINT
    return clue
