"""Tracks the job's processes over time: their roles, the ranks that have exited, and restarts by the launcher."""

import os
import threading
import time
from functools import partial
from typing import Any

from msgspec.structs import replace

from stallwatch.model.events import Event
from stallwatch.model.ray import is_ray_worker
from stallwatch.model.snapshot import RankExit
from stallwatch.probes.roles import JobProcess, Origin, assign_roles
from stallwatch.system import procfs
from stallwatch.system.calls import BackgroundCall
from stallwatch.system.procfs import Stat
from stallwatch.system.tree import ProcessTree

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_MAX_REMEMBERED = 4096


def _read_origin(pid: int) -> Origin:
    command = procfs.command(pid)
    programs = (procfs.executable(pid), *command[:1])
    python = any(os.path.basename(program).startswith("python") for program in programs)
    return Origin(command, procfs.environment(pid), procfs.link(f"{pid}/cwd"), python)


class ProcessTable:
    """The job's processes on this host, from /proc and the hook's events."""

    def __init__(self, tree: ProcessTree) -> None:
        self.tree = tree
        self.generation = 0  # how often the launcher has replaced all its ranks
        self.departures: list[RankExit] = []
        self.seen_pids: dict[int, float] = {}  # when each was last seen
        self._origins: dict[tuple[int, int, str], BackgroundCall[Origin]] = {}
        self._members: dict[tuple[int, int], JobProcess] = {}
        self._hooked: dict[int, int | None] = {}  # pid -> the rank that the hook gave
        self.exit_events: dict[int, Event] = {}
        self._signalled: dict[int, None] = {}  # pids that the job itself has told to end
        self._unseen: dict[int, int] = {}  # pid -> rank, of those that have said hello and were not yet listed
        self._has_listed_python = False
        self._launchers: dict[int, None] = {}  # pids that have started a rank 0, though no reading may have shown it
        self._refreshing = threading.Lock()

    @property
    def latest(self) -> list[Stat]:
        """The live members as of the last refresh."""
        return [each.stat for each in self._members.values()]

    def record(self, event: Event) -> None:
        """Take in an event from the hook."""
        if event.event == "hello":
            self.exit_events.pop(event.pid, None)
            self._signalled.pop(event.pid, None)
            self._launchers.pop(event.pid, None)
            self.note_hooked(event.pid, event.rank)
            if event.rank == 0:
                self._launchers[event.parent] = None
                _forget_oldest(self._launchers)
            if event.rank is not None and event.pid not in self.seen_pids:
                self._unseen[event.pid] = event.rank
                _forget_oldest(self._unseen)
        elif event.event == "signalled":
            self._signalled[event.target] = None
            _forget_oldest(self._signalled)
            self.departures = [self._with_exit_event(departure) for departure in self.departures]
        elif event.event == "goodbye":
            self.exit_events[event.pid] = event
            _forget_oldest(self.exit_events)
            if event.failure and not (self._has_listed_python or self.departures):  # it failed before the first reading
                self._unseen.setdefault(event.pid, event.rank or 0)
            # The relay's news can come after /proc's.
            self.departures = [self._with_exit_event(departure) for departure in self.departures]

    def note_hooked(self, pid: int, rank: int | None) -> None:
        self._hooked[pid] = self._hooked.get(pid) if rank is None else rank
        _forget_oldest(self._hooked)

    def refresh(self) -> list[JobProcess]:
        """Read /proc again, and return the live members, oldest first."""
        with self._refreshing:
            stats = self.tree.members()
            alive = [each for each in stats if not each.ended]
            self._origins = {_key(each): self._origin_of(each) for each in alive}
            members = {each.identity: self._member(each) for each in alive}
            assign_roles(list(members.values()))
            self._note_changes(members, stats)
            self._members = members
            self._has_listed_python |= any(each.python for each in members.values())
            self.seen_pids |= dict.fromkeys((each.pid for each in stats), time.monotonic())
            _forget_oldest(self.seen_pids)
            return list(members.values())

    def _origin_of(self, process: Stat) -> BackgroundCall[Origin]:
        call = self._origins.get(_key(process))
        command = call.value.command if call and call.value else []
        # In the middle of an exec, a process shows no command. A stand-in becomes its engine, under the same name.
        if call is None or (call.done and (not command or "/node/containers/bin/" in "".join(command[1:2]))):
            return BackgroundCall(partial(_read_origin, process.pid))
        return call

    def _member(self, process: Stat) -> JobProcess:
        origin = self._origins[_key(process)].wait(1.0) or Origin()
        values = (origin.environment.get(name, "") for name in _RANK_VARIABLES)
        declared_rank = self._hooked.get(process.pid)
        if declared_rank is None:
            declared_rank = next((int(value) for value in values if value.isdecimal()), None)
        earlier = self._members.get(process.identity)
        earlier_role = earlier.role if earlier and earlier.stat.name == process.name else None
        if process.pid in self._launchers and earlier_role in (None, "rank"):
            earlier_role = "launcher"
        return JobProcess(process, origin, origin.python or process.pid in self._hooked, declared_rank, earlier_role)

    def _note_changes(self, members: dict[tuple[int, int], JobProcess], stats: list[Stat]) -> None:
        """Record the ranks that have exited, and count a new generation once all of them have been replaced."""
        before = {identity: each for identity, each in self._members.items() if each.role == "rank"}
        now = {identity: each for identity, each in members.items() if each.role == "rank"}
        statuses = {each.identity: each.wait_status for each in stats}
        # Ray ends its workers as it likes, and tells the driver of one that fails.
        left = [key for key, each in before.items() if key not in members and not is_ray_worker(each.origin.command)]
        gone = [self._departure(before[key], statuses.get(key)) for key in left]
        departures = [*self.departures, *gone]
        if now and departures and not now.keys() & before.keys():
            self.generation += 1
            departures = []
        unseen = self._unseen_departures({each.stat.pid for each in members.values()})
        departures = [*unseen, *departures]
        present = {each.rank for each in now.values()}
        self.departures = list({each.rank: each for each in departures if each.rank not in present}.values())

    def _unseen_departures(self, listed: set[int]) -> list[RankExit]:
        """Return the ranks that came and went between two readings, and would else count as out of sight."""
        gone = []
        for pid, rank in list(self._unseen.items()):
            if pid not in listed and not procfs.live_processes([pid]):
                gone.append(self._with_exit_event(RankExit(pid, rank, "vanished", noticed_at=time.monotonic())))
            elif pid not in listed:
                continue
            self._unseen.pop(pid, None)
        return gone

    def _departure(self, member: JobProcess, wait_status: int | None) -> RankExit:
        pid, rank, declared = member.stat.pid, member.rank or 0, member.declared_rank is not None
        if wait_status is not None and os.WIFSIGNALED(wait_status):
            departure = RankExit(pid, rank, "killed", signal=os.WTERMSIG(wait_status))
        elif wait_status:
            departure = RankExit(pid, rank, "error")
        else:
            silent = pid in self._hooked and declared and wait_status is None
            departure = RankExit(pid, rank, "vanished" if silent else "unknown")
        departure.declared, departure.noticed_at = declared, time.monotonic()
        return self._with_exit_event(departure)

    def _with_exit_event(self, departure: RankExit) -> RankExit:
        departure = replace(departure, ended_by_job=departure.ended_by_job or departure.pid in self._signalled)
        exit_event = self.exit_events.get(departure.pid)
        if exit_event is None or (exit_event.how == "unknown" and departure.how in ("killed", "error")):
            return departure
        return replace(departure, how=exit_event.how, failure=exit_event.failure)


def _key(process: Stat) -> tuple[int, int, str]:
    return process.pid, process.started, process.name  # an exec changes the name


def _forget_oldest(table: dict[int, Any]) -> None:
    for key in list(table)[:-_MAX_REMEMBERED] if len(table) > _MAX_REMEMBERED else ():
        table.pop(key, None)
