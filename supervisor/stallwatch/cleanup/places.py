"""Finding and reopening files without following a symbolic link below the place being cleaned."""

import fnmatch
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_DEEPEST = 32  # for `**`


class Folder(NamedTuple):
    root: str  # chosen by the user or the job, so it may be a link
    parts: tuple[str, ...] = ()  # found by us, so none may be

    @property
    def path(self) -> str:
        return os.path.join(self.root, *self.parts)

    def child(self, name: str) -> "Folder":
        return Folder(self.root, (*self.parts, name))

    @contextmanager
    def opened(self) -> Iterator[int]:
        descriptor = os.open(self.root, _FOLDER)
        try:
            for part in self.parts:
                outer, descriptor = descriptor, os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(outer)
            yield descriptor
        finally:
            os.close(descriptor)

    def names(self) -> list[str]:
        """Nothing, if the folder is gone, unreadable or a link."""
        try:
            with self.opened() as descriptor:
                return sorted(os.listdir(descriptor))
        except (OSError, ValueError):
            return []

    def find(self, name: str) -> "Entry | None":
        try:
            with self.opened() as descriptor:
                return Entry(self, name, os.lstat(name, dir_fd=descriptor))
        except (OSError, ValueError):
            return None

    def entries(self) -> "list[Entry]":
        return [entry for name in self.names() if (entry := self.find(name))]


class Changed(Exception):
    """The name no longer leads to the file that was found, or the file was written since."""


class Entry(NamedTuple):
    folder: Folder
    name: str
    status: os.stat_result

    @property
    def path(self) -> str:
        return os.path.join(self.folder.path, self.name)

    @property
    def identity(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_mine(self) -> bool:
        return self.status.st_uid == os.geteuid()

    def require_same(self, now: os.stat_result) -> None:
        # Disks hand a freed inode number straight out again, so the number alone is no identity.
        if (now.st_dev, now.st_ino, now.st_ctime_ns) != (*self.identity, self.status.st_ctime_ns):
            raise Changed

    @contextmanager
    def opened(self) -> Iterator[int]:
        with self.folder.opened() as folder:
            # O_NONBLOCK: a pipe may have been swapped in.
            descriptor = os.open(self.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            self.require_same(os.fstat(descriptor))
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, limit: int) -> str:
        with self.opened() as descriptor:
            return os.fsdecode(os.read(descriptor, limit))


def entry_at(path: str) -> Entry | None:
    folder, name = os.path.split(path)
    return Folder(folder or ".").find(name)


def matching(pattern: str, cwd: str) -> Iterator[Entry]:
    """Expand a policy's glob. The folders before its first wildcard are the place being cleaned."""
    parts = pattern.split("/")
    fixed = next((index for index, part in enumerate(parts) if set(part) & set("*?[")), len(parts) - 1)
    root = os.path.join("/" if pattern.startswith("/") else cwd, *parts[:fixed])
    yield from _walk(Folder(root), [part for part in parts[fixed:] if part])


def _walk(folder: Folder, patterns: list[str]) -> Iterator[Entry]:
    if not patterns or len(folder.parts) > _DEEPEST:
        return
    first, *rest = patterns
    if first == "**":
        yield from _walk(folder, rest or ["*"])
    for name in fnmatch.filter(folder.names(), first):
        if name.startswith(".") and not first.startswith("."):
            continue
        if rest or first == "**":
            yield from _walk(folder.child(name), patterns if first == "**" else rest)
        elif entry := folder.find(name):
            yield entry


def as_text(path: str) -> str:
    """A name that is not UTF-8 must not break the encoder of whoever stores it."""
    return os.fsencode(path).decode(errors="backslashreplace")
