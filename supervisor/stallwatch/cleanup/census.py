"""The live processes that /proc shows, and what they hold. Each fact is read when first asked for."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from stallwatch.cleanup.places import Entry

_FORKED_WITHOUT_EXEC = 0x40


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


class Process:
    def __init__(self, pid: int, stat: str) -> None:
        head, _, tail = stat.rpartition(")")
        fields = tail.split()
        self.pid = pid
        self.name = head.partition("(")[2]
        self.parent = int(fields[1])
        self.is_fork = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        self.started = boot_time() + int(fields[19]) / os.sysconf("SC_CLK_TCK")
        # A process whose first thread has left reads as a zombie while the others work on.
        self.has_ended = fields[0] in "ZX" and int(fields[17]) <= 1

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name})"

    def link(self, name: str) -> str:
        try:
            return os.readlink(f"/proc/{self.pid}/{name}")
        except OSError:
            return ""

    def status_of(self, link: str) -> os.stat_result | None:
        """This reaches the file system, which may hang: ask only about links whose text is of interest."""
        try:
            return os.stat(f"/proc/{self.pid}/{link}")
        except OSError:
            return None

    @cached_property
    def is_mine(self) -> bool:
        # Not the owner of /proc/PID, which is root for a process that has changed its user.
        users = read_text(f"/proc/{self.pid}/status").partition("\nUid:")[2].split()[:4]
        return str(os.geteuid()) in users

    @cached_property
    def arguments(self) -> list[str]:
        return read_text(f"/proc/{self.pid}/cmdline").rstrip("\0").split("\0")

    @cached_property
    def environment(self) -> dict[str, str]:
        pairs = (item.partition("=") for item in read_text(f"/proc/{self.pid}/environ").split("\0"))
        return {name: value for name, _, value in pairs if name}

    def maps(self) -> str:
        """Empty where they may not be read. Not kept, since a rank's run to megabytes."""
        return read_text(f"/proc/{self.pid}/maps")

    def mapped_files(self, containing: str = "/") -> Iterator[tuple[int, int, str]]:
        """Device, inode and path."""
        for line in self.maps().split("\n"):
            if containing in line:
                *_, device, inode, path = line.split(None, 5)
                major, minor = device.split(":")
                yield os.makedev(int(major, 16), int(minor, 16)), int(inode), path

    def open_files(self) -> Iterator[tuple[str, str]]:
        """The link under /proc/PID, and the path."""
        with suppress(OSError):
            for number in os.listdir(f"/proc/{self.pid}/fd"):
                if (path := self.link(f"fd/{number}")).startswith("/"):
                    yield f"fd/{number}", path


def live_process(pid: int) -> Process | None:
    stat = read_text(f"/proc/{pid}/stat")
    return process if stat and not (process := Process(pid, stat)).has_ended else None


class Census:
    """One look at the host. Make a new one to look again."""

    @cached_property
    def processes(self) -> dict[int, Process]:
        found = (live_process(int(name)) for name in os.listdir("/proc") if name.isdigit())
        return {process.pid: process for process in found if process}

    @cached_property
    def own_pid(self) -> int:
        # Not getpid(): /proc may belong to an outer pid namespace.
        return int(os.readlink("/proc/self"))

    @cached_property
    def others(self) -> list[Process]:
        return [process for process in self.processes.values() if process.pid != self.own_pid]

    @cached_property
    def _open(self) -> dict[str, list[tuple[Process, str]]]:
        by_name = defaultdict(list)
        for process in self.processes.values():
            for link, path in process.open_files():
                by_name[os.path.basename(path)].append((process, link))
        return by_name

    @cached_property
    def _mapped(self) -> dict[tuple[int | str, int], Process]:
        holders: dict[tuple[int | str, int], Process] = {}
        for process in self.processes.values():
            for device, inode, path in process.mapped_files():
                # A semaphore is mapped under another name; btrfs and overlays report another device.
                holders[device, inode] = holders[os.path.basename(path), inode] = process
        return holders

    def openers(self, entry: Entry) -> list[Process]:
        return [
            process
            for process, link in self._open.get(entry.name, ())
            if (status := process.status_of(link)) and os.path.samestat(status, entry.status)
        ]

    def holder(self, entry: Entry) -> Process | None:
        mapper = self._mapped.get(entry.identity) or self._mapped.get((entry.name, entry.status.st_ino))
        return mapper or next(iter(self.openers(entry)), None)

    @cached_property
    def _working(self) -> dict[str, list[Process]]:
        by_name = defaultdict(list)
        for process in self.others:
            by_name[os.path.basename(process.link("cwd"))].append(process)
        return by_name

    def working_in(self, path: str) -> list[Process]:
        folder = os.stat(path)
        return [
            process
            for process in self._working.get(os.path.basename(os.path.realpath(path)), ())
            if (status := process.status_of("cwd")) and os.path.samestat(status, folder)
        ]
