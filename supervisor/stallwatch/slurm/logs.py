"""Finds the files that a job's output really goes to, and follows them. Slurm only knows their patterns."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from stallwatch.probes import procfs
from stallwatch.runtimes.interface import Output

MOST_FILES = 4
_KEPT_BYTES = 128 << 10


def streams_of(pids: Iterable[int]) -> list[str]:
    return [f"/proc/{pid}/fd/{stream}" for pid in pids for stream in (1, 2)]


def files_written_by(pids: Iterable[int]) -> list[str]:
    """With `-o FILE`, srun itself writes what the tasks print."""
    return [
        f"/proc/{pid}/fd/{number}"
        for pid in pids
        for number, target in procfs.descriptors(pid)
        if any(file.writable for file in procfs.open_files(pid, [(number, target)]))
    ]


def open_regular(links: Iterable[str]) -> Iterator[int]:
    """Never a pipe: reading one would take output away from its reader.

    A file that is open for appending, as all of Slurm's are, is left at its end: what it holds may be an earlier run's.
    """
    for link in links:
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.stat(link).st_mode):
                descriptor = os.open(link, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
                os.lseek(descriptor, 0, os.SEEK_END if _appends(link) else os.SEEK_SET)
                yield descriptor


def _appends(link: str) -> bool:
    about = procfs.read(link.removeprefix("/proc/").replace("/fd/", "/fdinfo/"))
    flags = about.partition(b"flags:")[2].split()[:1]
    return not flags or bool(int(flags[0], 8) & os.O_APPEND)


class Logs:
    """A few open files, each on a channel of its own. They stay readable when their writers have gone."""

    def __init__(self, skip_the_past: bool, earlier: "Logs | None" = None) -> None:
        """`earlier` followed the last attempt: what is added to its files from now on is this one's."""
        self.descriptors: list[int] = []
        self._offsets: list[int] = []
        self._skips = skip_the_past
        # Its offsets, and not the files' sizes, since a look at a file system that hangs would hang too.
        self._ends = dict(zip(earlier._files, earlier._offsets, strict=False)) if earlier else {}
        self._files: list[tuple[int, int]] = []

    def add(self, descriptors: Iterable[int]) -> None:
        """Takes them over."""
        for descriptor in descriptors:
            status = os.fstat(descriptor)
            file = status.st_dev, status.st_ino
            if file in self._files or len(self.descriptors) == MOST_FILES or not stat.S_ISREG(status.st_mode):
                os.close(descriptor)
            else:
                past = os.lseek(descriptor, 0, os.SEEK_CUR) if self._skips else 0
                self._offsets.append(min(past, self._ends.get(file, past)))
                self._files.append(file)
                self.descriptors.append(descriptor)

    def read(self) -> list[Output]:
        output = []
        for channel, descriptor in enumerate(self.descriptors):
            size = os.fstat(descriptor).st_size
            offset = self._offsets[channel] if self._offsets[channel] <= size else 0  # it was truncated
            start = max(offset, size - _KEPT_BYTES)
            if data := os.pread(descriptor, size - start, start):
                output.append(Output(channel, data, after_gap=start > offset))
            self._offsets[channel] = start + len(data)
        return output

    def __del__(self) -> None:
        """Only here is it sure that no abandoned read still uses them."""
        for descriptor in self.descriptors:
            os.close(descriptor)
