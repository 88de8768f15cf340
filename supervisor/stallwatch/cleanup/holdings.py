"""What a job holds while it runs: the proof, once it has ended, that a leftover is its own."""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from stallwatch.cleanup.census import Process, live_process
from stallwatch.cleanup.extensions import extension_root
from stallwatch.cleanup.places import Entry, as_text
from stallwatch.cleanup.segments import SHM, kind_of, maker_pid
from stallwatch.cleanup.sight import birth_time

# Past these the oldest are forgotten, and are then judged like anybody's.
_MOST_PROCESSES = _MOST_SEGMENTS = 4096
_MOST_LOCKS = 256
_MOST_ROOTS = 64
_OUTLIVES_RECORD = 60.0  # how long a process may have lived on after it was last seen
_TICK = 0.02  # start times and file times are both coarse


class Member(Struct, frozen=True):
    pid: int
    started: float
    seen: float


class Segment(Struct, frozen=True):
    name: str
    device: int
    inode: int
    made_by_job: bool  # otherwise it is older than the job, which only attached to it


class Lock(Struct, frozen=True):
    path: str
    device: int
    inode: int
    modified_ns: int

    def is_same(self, entry: Entry) -> bool:
        return (self.device, self.inode, self.modified_ns) == (*entry.identity, entry.status.st_mtime_ns)


class Holdings(Struct, frozen=True):
    """Of one attempt on one host. Times are seconds since the epoch."""

    started: float | None = None
    processes: tuple[Member, ...] = ()
    segments: tuple[Segment, ...] = ()
    locks: tuple[Lock, ...] = ()
    extension_roots: tuple[str, ...] = ()

    def had_process(self, pid: int, at: float) -> bool:
        return any(
            member.pid == pid and member.started - _TICK <= at <= member.seen + _OUTLIVES_RECORD
            for member in self.processes
        )


def record_holdings(pids: Sequence[int], earlier: Holdings | None = None) -> Holdings:
    """Add what these processes hold now to an earlier record of the same attempt."""
    earlier = earlier or Holdings()
    now = time.time()
    live = [process for pid in pids if (process := live_process(pid))]
    if not live:
        return earlier
    started = min(earlier.started or now, *(process.started for process in live))

    members = {member.pid: member for member in earlier.processes if now - member.seen < _OUTLIVES_RECORD}
    members.update((process.pid, Member(process.pid, process.started, now)) for process in live)
    locks = {lock.path: lock for lock in earlier.locks}
    roots = dict.fromkeys(earlier.extension_roots)
    for process in live:
        for lock in _open_locks(process):
            locks.pop(lock.path, None)
            locks[lock.path] = lock
        if process.environment:
            roots[as_text(extension_root(process.environment, process.link("cwd") or "/"))] = None
    return Holdings(
        started,
        tuple(members.values())[-_MOST_PROCESSES:],
        tuple(_segments(live, earlier.segments, started))[-_MOST_SEGMENTS:],
        tuple(locks.values())[-_MOST_LOCKS:],
        tuple(roots)[-_MOST_ROOTS:],
    )


def _open_locks(process: Process) -> Iterator[Lock]:
    for link, path in process.open_files():
        status = process.status_of(link) if "lock" in os.path.basename(path).lower().replace("block", "") else None
        if status and stat.S_ISREG(status.st_mode) and status.st_nlink:
            yield Lock(as_text(path), status.st_dev, status.st_ino, status.st_mtime_ns)


def _segments(live: Sequence[Process], earlier: Iterable[Segment], started: float) -> Iterator[Segment]:
    try:
        with os.scandir(SHM) as listing:
            present = {item.inode(): item.name for item in listing if kind_of(item.name)}
        device = os.stat(SHM).st_dev
    except OSError:
        return
    for segment in earlier:
        if present.get(segment.inode) == segment.name:
            del present[segment.inode]
            yield segment
    pids = {process.pid for process in live}
    for process in live:
        if not present:  # the usual case, which spares reading any maps
            return
        for mapped_device, inode, _ in process.mapped_files(containing=f" {SHM}/"):
            if mapped_device == device and (name := present.pop(inode, None)):
                with suppress(OSError):
                    made_by_job = maker_pid(name) in pids or _made_at(f"{SHM}/{name}") >= started - _TICK
                    yield Segment(name, device, inode, made_by_job)


def _made_at(path: str) -> float:
    status = os.lstat(path)
    return min(birth_time(path) or status.st_ctime, status.st_mtime, status.st_atime)
