"""Whether the owner of a lock file lives."""

import os
import re
import stat
import time
from collections.abc import Collection
from functools import partial

from stallwatch.cleanup.census import Census, Process
from stallwatch.cleanup.extensions import LOCK
from stallwatch.cleanup.holdings import Holdings
from stallwatch.cleanup.leases import is_locked, use_of
from stallwatch.cleanup.leftover import SECOND_LOOK_AFTER, Owner, Verdict, guarded
from stallwatch.cleanup.places import Entry, Folder, entry_at
from stallwatch.cleanup.sight import Sight, in_host_namespace, sight_of

_ABANDONED_AFTER = 3600.0
_LARGEST_LOCK = 1024
_COMPILER = re.compile(
    r"(.*-)?(ninja|g?make|cc|c\+\+|gcc|g\+\+|clang(\+\+)?|cc1(plus)?|lto1|as|ld(\.\w+)?|collect2|s?ccache"
    r"|nvcc|cicc|ptxas|cudafe\+\+|fatbinary|nvlink|hipcc|icpx)(-[\d.]+)?"
)
_SHELLS = {"sh", "bash", "dash", "zsh", "fish", "csh", "tcsh", "ksh"}
_SIGNATURE = re.compile(r"\s*(\d{1,7})(?:\s+(\S+)|\s*$)")  # a pid, and from filelock a host name


def lock_owner(path: str, waiters: Collection[int] = (), holdings: Holdings | None = None) -> Owner:
    """Whether anybody will ever release this lock. It takes 0.3 s to say "dead".

    `waiters` are pids known to be waiting for it, which are not taken for its owner. `holdings` are
    the job's: on a network file system they show that the owner was one of its own processes.
    """
    entry = entry_at(path)
    if entry is None:
        return "unknown"
    judge = partial(judge_lock, entry, holdings or Holdings(), waiters=waiters)
    if (owner := guarded(judge, Census()).owner) != "dead":
        return owner
    return guarded(lambda census: _watch(entry) or judge(census), Census()).owner


def _watch(entry: Entry) -> Verdict | None:
    """An flock that passes from hand to hand is free at some moments, and its file never changes."""
    is_local = sight_of(entry.folder) is not Sight.NETWORK
    until = time.monotonic() + SECOND_LOOK_AFTER
    while time.monotonic() < until:
        time.sleep(0.01)
        if not (is_local and use_of(entry) == "free") and is_locked(entry):
            return Verdict("alive", "live processes take it in turn")
    return None


def is_baton(entry: Entry) -> bool:
    """torch's lock is empty and, by an oversight, executable. Its owner keeps it open."""
    return entry.status.st_size == 0 and bool(entry.status.st_mode & stat.S_IXUSR)


def judge_lock(entry: Entry, holdings: Holdings, census: Census, waiters: Collection[int] = ()) -> Verdict:
    if not entry.is_file or entry.status.st_size > _LARGEST_LOCK:
        return Verdict("unknown", "it does not look like a lock file")
    sight = sight_of(entry.folder)
    use = "untold" if sight is Sight.NETWORK else use_of(entry)
    openers = census.openers(entry)
    if owner := next((process for process in openers if process.pid not in waiters), None):
        return Verdict("alive", f"{owner} has it open")
    if use != "free" and is_locked(entry):
        return Verdict("alive", "a live process has it locked")
    if builder := at_work(entry.folder, census, compilers_only=entry.name != LOCK):
        return builder
    if openers:
        return Verdict("unknown", f"only {openers[0]}, which waits for it, has it open")
    if use == "held":
        return Verdict("alive", "a process in another container, or of another user, has it open")
    if signed := _by_signature(entry, census):
        return signed
    if any(lock.is_same(entry) for lock in holdings.locks):
        return Verdict("dead", "the ended attempt held it, and nobody does now")

    can_see_owner = sight is Sight.WHOLE and (entry.is_mine or use == "free")
    stays_open = is_baton(entry) or (entry.name == LOCK and entry.status.st_size == 0)
    if can_see_owner or (use == "free" and stays_open):
        return Verdict("dead", "nobody has it open or locked, and no compiler works in its folder")
    quiet = time.time() - last_change(entry.folder)
    if quiet >= _ABANDONED_AFTER:
        return Verdict("dead", f"its folder has not changed for {quiet / 60:.0f} minutes")
    where = "another user" if sight is Sight.WHOLE else sight.value
    return Verdict("unknown", f"{where} could own it, and its folder changed {max(quiet, 0):.0f} s ago")


def at_work(folder: Folder, census: Census, compilers_only: bool = False) -> Verdict | None:
    """A compiler outlives a killed builder, and goes on writing to the build's folder."""
    present = census.working_in(folder.path)
    if compiler := next((process for process in present if _COMPILER.fullmatch(process.name)), None):
        return Verdict("alive", f"{compiler} compiles in its folder")
    if not compilers_only and (other := next((process for process in present if not _is_prompt(process)), None)):
        return Verdict("unknown", f"{other} works in its folder")
    return None


def _is_prompt(process: Process) -> bool:
    return process.name in _SHELLS and all(argument.startswith("-") for argument in process.arguments[1:])


def _by_signature(entry: Entry, census: Census) -> Verdict | None:
    """Some owners write their pid into the lock, and need not keep it open."""
    signature = _SIGNATURE.match(entry.read(_LARGEST_LOCK))
    if not signature or signature[2] not in (None, os.uname().nodename):
        return None
    owner = census.processes.get(int(signature[1]))
    if owner and owner.started <= entry.status.st_ctime + 1:
        return Verdict("alive", f"it names {owner}")
    if signature[2] and entry.is_mine and in_host_namespace("pid"):
        return Verdict("dead", f"it names process {signature[1]} of this host, which has ended")
    return None


def last_change(folder: Folder) -> float:
    with folder.opened() as descriptor:
        return max([os.fstat(descriptor).st_mtime, *(entry.status.st_mtime for entry in folder.entries())])
