"""Where protected files are kept. The supervisor imports this module too."""

from __future__ import annotations

import os
import stat

PREFIX = ".stallwatch-kept-"
PREVIOUS = "previous"  # in a store: the directory, and the suffix, of the files that a save is replacing
CHOSEN = "chosen"  # in a store: the checkpoint that the attempt was started over

_SPARE_BYTES = 64 << 20


def ancestors(directory: str) -> list[str]:
    """List an absolute directory and those above it, the lowest first."""
    parent = os.path.dirname(directory)
    return [directory] if parent == directory else [directory, *ancestors(parent)]


def is_within(path: str, top: str) -> bool:
    return f"{path}/".startswith(f"{top}/")


def places(directory: str, cwd: str) -> list[str]:
    """List the directories that could hold a store for files in `directory`, the best first.

    A store must be on the same file system, and should be out of the reach of `rm -rf out`. So it goes in the working
    directory if the files are under that, or else as high up as the user owns.
    """
    device = os.stat(directory).st_dev
    own: list[str] = []
    shared: list[str] = []
    for each in ancestors(directory)[:-1]:
        status = os.stat(each)
        if status.st_dev != device:
            break
        if os.access(each, os.W_OK):
            is_own = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
            (own if is_own else shared).append(each)
        if each == cwd:
            return sorted(own + shared, key=len)
    return [*own[:0:-1], *shared[:1], *own[:1]]


def make(place: str, key: str) -> str:
    """Make a run's store in `place`, and return its path."""
    store = os.path.join(place, PREFIX + key)
    os.makedirs(store, mode=0o700, exist_ok=True)
    if not is_own(store):
        raise PermissionError(13, "it belongs to another user", store)
    if not os.path.exists(ignore := os.path.join(store, ".gitignore")):
        with open(ignore, "w") as file:
            file.write("*\n")
    return store


def is_own(store: str) -> bool:
    """Whether this is a directory of this user's. In a shared place, anybody could have made one of that name."""
    try:
        status = os.lstat(store)
    except OSError:
        return False
    # A file server may record another owner than the one who asked; then it does so for the parent too.
    owners = (os.geteuid(), os.stat(os.path.dirname(store)).st_uid)
    return stat.S_ISDIR(status.st_mode) and status.st_uid in owners


def has_room(directory: str, size: int) -> bool:
    """Whether the disk can take `size` more bytes, with some to spare."""
    disk = os.statvfs(directory)
    spare = min(max(size // 10, _SPARE_BYTES), disk.f_blocks * disk.f_frsize // 10)
    return not disk.f_blocks or disk.f_bavail * disk.f_frsize >= size + spare  # some FUSE mounts report no size
