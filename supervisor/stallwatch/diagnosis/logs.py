"""Finds the root cause in a log, among the secondary errors that the other ranks and the launcher add."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import zip_longest

from stallwatch.diagnosis.advice import advice_for, headline_for
from stallwatch.diagnosis.clues import Clue, clues_in
from stallwatch.diagnosis.exceptions import STORAGE_FAULT, while_loading, wrong_kind_of_path
from stallwatch.diagnosis.signatures import EXTERNAL_CAUSES, SCHEDULER_CAUSES, SIGNALLED, Weight
from stallwatch.diagnosis.tracebacks import WRAPPER
from stallwatch.diagnosis.verdict import culprit_at, digest
from stallwatch.model.causes import KNOWN_CAUSES
from stallwatch.model.diagnosis import Diagnosis
from stallwatch.model.frames import place, saves, user_frame

# A fault of a machine is often reported last, by the kernel or the scheduler, after all that it broke.
_REPORTED_LATE = {
    "network": ("gpu-fault", "host-oom"),
    "torn-checkpoint": ("disk-full",),
    "extension-build": ("disk-full", "host-oom"),
}
_OF_THOSE_WHO_WAIT = ("collective-timeout", "rendezvous")
_BROKEN_BY_NAN = re.compile(r"(?:Value|Index|Assertion|Runtime|ZeroDivision|Overflow|LinAlg)Error$")
_LONGEST_QUOTE = 240
_LONGEST_MESSAGE = 60  # lines
_LAUNCHER_RANK = re.compile(r"Root Cause \(first observed failure\):.{0,400}?\brank +: (\d{1,7})", re.DOTALL)
_FAILED_BUILD = re.compile(
    r"Error building extension '([\w.-]+)'|Unable to JIT load the ([\w.-]+) op"
    r"|FAILED: (?:\[code=\d+\] )?([\w.-]+)\.so\b"
    r"|ImportError: (/\S{1,400})/[\w.-]+\.so: (?:cannot open|undefined symbol|file too short|invalid ELF)"
)


def explain_log(text: str) -> Diagnosis | None:
    """Diagnose a failure from its log alone. None if the log shows no failure."""
    root = root_of(clues_in(text))
    return explain_clue(root, text) if root else None


def root_of(clues: Sequence[Clue], failed: bool = False) -> Clue | None:
    """Pick the clue that caused the rest. If the job is known to have `failed`, a final warning may be it."""
    live = [clue for clue, after in zip_longest(clues, clues[1:]) if not (clue.outlived or _wraps_echo(clue, after))]
    if causes := [clue for clue in live if clue.weight >= Weight.SYMPTOM]:
        return _with_callers(reduce(lambda root, later: later if _explains(later, root) else root, causes), clues)
    if not failed and all(clue.tentative for clue in live):
        return None
    # Steps may follow a rank's death, if the ranks need not wait for one another.
    dead = [clue for clue in clues if clue.weight == Weight.ROOT and clue.frames and clue.rank is not None]
    best = max([*dead[-1:], *live], key=lambda clue: (clue.weight, clue.cause != "unknown"), default=None)
    # An abort often follows from another failure, but it does explain a lost peer.
    aborts = (clue for clue in live if best and best.cause == clue.cause == "dead-rank" and "SIGABRT" in clue.text)
    return next(aborts, best)


def _wraps_echo(clue: Clue, after: Clue | None) -> bool:
    """Whether it only passes on a worker's report of a lost peer."""
    quotes = after and after.frames and after.weight == Weight.SECONDARY and after.line - clue.line <= _LONGEST_MESSAGE
    return bool(quotes and clue.cause == "unknown" and WRAPPER.search(clue.text))


def _with_callers(root: Clue, clues: Sequence[Clue]) -> Clue:
    """Give an exception that a library caught the job's own frames, from a chain that shows the same cause."""
    if root.chain is None or user_frame(root.frames):
        return root
    chains = {clue.chain for clue in clues if clue.cause == root.cause and root.rank in (None, clue.rank)} - {None}
    callers = next((clue.frames for clue in clues if clue.chain in chains and user_frame(clue.frames)), [])
    return replace(root, frames=[*root.frames, *callers])


def explain_clue(root: Clue, log: str) -> Diagnosis:
    """Build the diagnosis for a root clue."""
    known = KNOWN_CAUSES[root.cause]
    frame = user_frame(root.frames)
    rank = root.rank
    if rank is None and (named := _LAUNCHER_RANK.search(log)):
        rank = int(named[1])
    # A rank that reports a timeout or a lost peer is the one that waited.
    is_victim = root.cause in (*_OF_THOSE_WHO_WAIT, *SCHEDULER_CAUSES) or root.weight == Weight.SECONDARY
    is_parents = "ProcessExitedException" in root.text  # the line is that of the process which spawned the dead one
    blamed = not is_victim and (rank is not None or (frame is not None and not is_parents))
    where = f" on rank {rank}" if blamed and rank is not None else ""
    where += f" at {_quoted(place(frame))}" if frame else ""
    if frame and (is_victim or is_parents):
        witness = f" by rank {rank}" if is_victim and rank is not None else ""
        where = f" (noticed at {_quoted(place(frame))}{witness})"
    failed_load = root.cause == "torn-checkpoint" and not saves(root.frames) and "exists" not in root.text
    outside = root.cause == "network" or (root.cause == "disk-full" and bool(STORAGE_FAULT.search(root.text)))
    return Diagnosis(
        cause=root.cause,
        summary=f"{headline_for(root)}{where}: {_quoted(root.text)}",
        culprits=[culprit_at(rank, None, None if is_parents else frame)] if blamed else [],
        advice=advice_for(root),
        # Which rank fails first, and the numbers in its message, differ from one attempt to the next.
        fingerprint=digest([root.cause, place(frame), root.exception]) if frame else None,
        transient=known.transient or outside,
        outside=outside,
        loading_checkpoint=failed_load or (while_loading(root.frames) and not wrong_kind_of_path(root.text)),
        failed_builds=_failed_builds(log) if root.cause == "extension-build" else [],
        signalled=bool(SIGNALLED.search(log)),
    )


def _quoted(text: str) -> str:
    """Put the job's text on one short line, without control characters."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * _LONGEST_QUOTE]).split())
    return line if len(line) <= _LONGEST_QUOTE else f"{line[: _LONGEST_QUOTE - 3]}..."


def _explains(later: Clue, root: Clue) -> bool:
    """Whether a later clue is the reason for an earlier one."""
    if later.streak and root.generic:
        return bool(_BROKEN_BY_NAN.search(root.exception))
    if root.chain is not None and root.chain == later.chain:
        if later.generic and not root.generic:
            return False
        if root.generic and later.generic:
            better = (later.cause == "user-error") >= (root.cause == "user-error")
            return bool(WRAPPER.search(root.text)) or (better and not user_frame(root.frames))
        if root.generic:
            return later.cause != "collective-timeout" or not user_frame(root.frames) or root.cause == "unknown"
    if root.generic and later.rank == root.rank and 0 < later.line - root.line <= _LONGEST_MESSAGE:
        # A wrapper quotes the exception that it wraps.
        firm = later.weight == Weight.ROOT and later.cause not in (*EXTERNAL_CAUSES, "unknown")
        if firm and (WRAPPER.search(root.text) or not (later.frames or later.generic)):
            return True
        if root.cause == "unknown" and WRAPPER.search(root.text) and later.exception and later.cause != "unknown":
            return True
    if root.cause == "unknown" and not root.frames and root.rank in (None, later.rank):
        # Python prints frames as it dies. An error with none was caught, or came from an earlier command of a script.
        return later.cause not in _OF_THOSE_WHO_WAIT and (later.cause != "unknown" or bool(later.frames))
    if root.cause == "unknown" and later.weight == Weight.ROOT and not later.generic:
        return later.cause not in SCHEDULER_CAUSES or not root.frames
    if root.cause == "unknown" and root.rank is None and later.cause == "user-error" and later.rank is not None:
        return True  # a rank's own exception, against one of a helper
    if later.cause == root.cause:
        # A library's own message comes first; the traceback says where.
        return not root.frames and bool(later.frames) and root.rank in (None, later.rank)
    return _outranks(later, root)


def _outranks(later: Clue, root: Clue) -> bool:
    """Whether a later clue of another cause is the better explanation."""
    if root.weight == Weight.ROOT:
        return later.weight == Weight.ROOT and later.cause in _REPORTED_LATE.get(root.cause, ())
    if later.weight < Weight.ROOT:
        return root.cause == "network" and later.cause == "rendezvous"
    if later.cause in SCHEDULER_CAUSES:
        return root.cause in ("host-oom", "dead-rank", "network")
    if later.generic:
        # After a timeout, a rank's own clean-up raises too.
        waited = root.cause in _OF_THOSE_WHO_WAIT and root.rank is not None
        return root.cause == "host-oom" or (waited and later.rank not in (None, root.rank))
    return True


def _failed_builds(log: str) -> list[str]:
    found = (match[match.lastindex or 0] for match in _FAILED_BUILD.finditer(log))
    return list(dict.fromkeys(name for name in found if "-packages" not in name))
