"""Who could still open a segment that nobody holds now: its maker, or a process that was handed its name."""

import glob
import os
from collections.abc import Mapping
from functools import cached_property

from stallwatch.cleanup.census import Census, Process, read_text
from stallwatch.cleanup.places import Entry

_SLACK = 2.0  # Python starts its resource tracker just after it makes the first segment


class Recipients:
    def __init__(self, census: Census) -> None:
        self.census = census

    def maker(self, pid: int, entry: Entry) -> Process | None:
        process = self.census.processes.get(pid)
        return process if process and process.started <= entry.status.st_ctime + _SLACK else None

    def of_tensor(self, entry: Entry) -> Process | None:
        """A queued batch outlives the worker that made it, but not the manager that its receiver must ask."""
        return next((p for p in self._managers if p.started <= entry.status.st_ctime + _SLACK), None)

    def of_python_segment(self, entry: Entry) -> Process | None:
        return next((p for p in self._pythons if self._remembers_from(p) <= entry.status.st_ctime + _SLACK), None)

    def told_of(self, entry: Entry) -> Process | None:
        """A process that has the name in its arguments or its environment."""
        return next(
            (p for p in self._mine if entry.name in " ".join(p.arguments) or mentions(p.environment, entry)), None
        )

    @cached_property
    def any_manager_listens(self) -> bool:
        """The containers of a pod share their sockets, though not their processes."""
        return "/torch-shm-dir-" in read_text("/proc/net/unix")

    @cached_property
    def _mine(self) -> list[Process]:
        return [process for process in self.census.processes.values() if process.is_mine]

    @cached_property
    def _managers(self) -> list[Process]:
        return [process for process in self.census.others if process.name == "torch_shm_manag" and process.is_mine]

    @cached_property
    def _pythons(self) -> list[Process]:
        return [p for p in self._mine if p.pid != self.census.own_pid and _can_share_memory(p)]

    def _remembers_from(self, process: Process) -> float:
        """An orphaned fork knows whatever its parent knew, and that parent may have been of any age."""
        parent = self.census.processes.get(process.parent)
        is_orphan = process.is_fork and (parent is None or parent.link("exe") != process.link("exe"))
        return 0.0 if is_orphan else process.started


def mentions(environment: Mapping[str, str], entry: Entry) -> bool:
    return any(entry.name in value for value in environment.values())


def _can_share_memory(process: Process) -> bool:
    """Whether it is a Python that has loaded the module behind SharedMemory, or may have."""
    maps = process.maps()
    if not maps:
        return process.name.startswith(("python", "pt_"))
    if "/_posixshmem." in maps:
        return True
    folder, program = os.path.split(process.link("exe").removesuffix(" (deleted)"))
    if not program.startswith("python"):
        return False
    # Some builds have the module inside the interpreter, where it leaves no trace.
    prefix = glob.escape(f"/proc/{process.pid}/root{os.path.dirname(folder)}")
    return not glob.glob(f"{prefix}/lib*/{glob.escape(program)}/lib-dynload/_posixshmem.*")
