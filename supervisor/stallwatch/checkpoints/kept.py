"""Keeps a second name or a copy of each file of one checkpoint, out of the job's way, and puts them back."""

import contextlib
import errno
import fcntl
import glob
import json
import math
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from stallwatch.checkpoints import aside, names
from stallwatch.checkpoints.layouts import accelerate
from stallwatch.hook.site.stallwatch_hook import stores
from stallwatch.model.run import Moved
from stallwatch.system.digests import digest
from stallwatch.system.files import write_atomically

FORMAT_VERSION = 1
SMALL_FILE = 1 << 20  # a copy of one takes no space to speak of

_FICLONE = 0x40049409
_COPIED_BYTES = 32 << 20  # the smallest files are copied, up to this much in all: a copy is safe from any writer
_CHUNK = 1 << 30


class Manifest(Struct):
    """What a store holds of one checkpoint. Paths are relative to the directory that holds the store."""

    version: int
    path: str
    step: int | None
    files: dict[str, tuple[int, int, int]]  # the size, the original's mtime and the kept file's, in nanoseconds
    links: dict[str, str]
    directories: list[str]
    shares_files: bool = False  # by hard links
    exposed: list[str] = []  # linked, though an overwrite of them would not be seen coming


class KeptCheckpoint:
    """One checkpoint in a store. The manifest is written last and removed first, so it never lists a part."""

    def __init__(self, directory: str, manifest: Manifest) -> None:
        self.directory, self.manifest = directory, manifest
        self._place = os.path.dirname(os.path.dirname(directory))
        self.original, self.path = self._original(manifest.path), self._kept(manifest.path)

    @property
    def is_in_place(self) -> bool:
        """Whether the job has left the original as it was."""
        return not self._damaged()

    @property
    def modified(self) -> float:
        return max((written for _, written, _ in self.manifest.files.values()), default=0) / 1e9

    @property
    def size(self) -> int:
        return sum(size for size, _, _ in self.manifest.files.values())

    @property
    def own_bytes(self) -> int:
        """The size of the files that have no other name than ours."""
        total = 0
        for name in self.manifest.files:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self._kept(name))
                total += status.st_size if status.st_nlink == 1 else 0
        return total

    @property
    def whereabouts(self) -> str:
        return f"It is kept as {self.path}; delete {os.path.dirname(self.directory)} when you no longer want it."

    @property
    def is_recoverable(self) -> bool:
        """False if a writer that the hook did not see has gone through a hard link."""
        files = self.manifest.files
        return all(_mark(self._kept(name)) == (files[name][0], files[name][2]) for name in self._damaged())

    @property
    def is_half_overwritten(self) -> bool:
        """Whether the job has saved new weights over it but no optimizer, or the reverse."""
        return names.is_one_half(self._damaged(), self.manifest.files)

    def put_back(self) -> list[Moved]:
        """Restore what is missing or was overwritten, and empty the store. What the job wrote there is moved aside."""
        damaged = self._damaged()
        reason = "it was written over the checkpoint that the run had got further with"
        moved = displace([self._original(name) for name in damaged], self.original, reason)
        self.restore_missing()
        self.release()
        return moved

    def restore_missing(self) -> list[str]:
        """Move those files back whose names are free, and return their paths."""
        restored = []
        for name in self.manifest.directories:
            os.makedirs(self._original(name), exist_ok=True)
        for name in self.manifest.files:
            if not os.path.lexists(original := self._original(name)) and os.path.exists(self._kept(name)):
                os.makedirs(os.path.dirname(original), exist_ok=True)
                restored.append(shutil.move(self._kept(name), original))
        for name, target in self.manifest.links.items():
            with contextlib.suppress(FileExistsError):
                os.symlink(target, self._original(name))
        return restored

    def release(self) -> None:
        _clear(self.directory)

    def _damaged(self) -> list[str]:
        """List the files that are gone or changed. A log in the checkpoint's directory may well change."""
        is_alone = len(self.manifest.files) == 1
        return [
            name
            for name, (size, written, kept) in self.manifest.files.items()
            if (mark := _mark(self._original(name))) not in ((size, written), (size, kept))
            and (mark is None or is_alone or not (name.endswith(names.LOG_SUFFIXES) or "tfevents" in name))
        ]

    def _original(self, name: str) -> str:
        return os.path.join(self._place, name)

    def _kept(self, name: str) -> str:
        return os.path.join(self.directory, name)


def slot_for(prefix: str, name: str) -> str:
    """Make a name in a store from any text, such as a path."""
    return prefix + digest(name)


def find_stores(key: str, directories: Iterable[str]) -> list[str]:
    """Find a run's stores, which lie in its checkpoint directories or above them."""
    places = {place for each in directories for place in stores.ancestors(os.path.realpath(each))}
    return sorted(filter(stores.is_own, (os.path.join(place, stores.PREFIX + key) for place in places)))


def find(found: Iterable[str], slot: str) -> KeptCheckpoint | None:
    """Open what one of these stores keeps under the name `slot`."""
    for directory in (os.path.join(store, slot) for store in found):
        with contextlib.suppress(FileNotFoundError, ValueError, msgspec.ValidationError):
            manifest = msgspec.convert(json.loads(Path(f"{directory}.json").read_bytes()), Manifest)
            if manifest.version == FORMAT_VERSION:
                return KeptCheckpoint(directory, manifest)
    return None


def find_all(found: Iterable[str], prefix: str) -> list[KeptCheckpoint]:
    """Open what these stores keep under names that begin with `prefix`."""
    slots = ((store, name) for store in found for name in glob.glob(f"{prefix}*.json", root_dir=store))
    return [copy for store, name in slots if (copy := find([store], name.removesuffix(".json")))]


def keep(
    paths: Sequence[str],
    step: int | None,
    key: str,
    slot: str,
    cwd: str,
    may_link: Callable[[str], bool],
    largest_copy: float = math.inf,
    room_for: int = 0,
) -> KeptCheckpoint:
    """Protect the checkpoint that consists of `paths`. Raises OSError if that cannot be done.

    `may_link` says of a file whether a hard link is enough, because nothing will overwrite it unseen.
    `room_for` is how many more bytes must stay free.
    """
    paths = [os.path.realpath(path) for path in paths]
    home = os.path.commonpath([os.path.dirname(path) for path in paths])
    entries = {path: os.lstat(path) for top in paths for path in _walk(top)}
    entries |= {path: os.lstat(path) for path in _links_to(paths, home)}
    size = sum(status.st_blocks * 512 for status in entries.values())
    if not stores.has_room(home, size + room_for):
        raise OSError(errno.ENOSPC, f"the disk has no room for another {size / 1e9:.2g} GB")
    places = stores.places(home, os.path.realpath(cwd))
    failure = OSError(errno.EACCES, f"{home} cannot be written to")
    for place in places:
        directory = os.path.join(place, stores.PREFIX + key, slot)
        manifest = Manifest(FORMAT_VERSION, os.path.relpath(paths[0], place), step, {}, {}, [])
        try:
            _clear(directory)
            stores.make(place, key)
            copy_limit = largest_copy if stores.has_room(place, 2 * size) else -1
            _fill(directory, manifest, entries, may_link, copy_limit, is_last_place=place == places[-1])
            # Unlike msgspec, json keeps file names that are not UTF-8.
            write_atomically(Path(f"{directory}.json"), json.dumps(msgspec.to_builtins(manifest)).encode())
            return KeptCheckpoint(directory, manifest)
        except OSError as error:
            failure = error
            with contextlib.suppress(OSError):
                _clear(directory)
    raise failure


def _fill(
    directory: str,
    manifest: Manifest,
    entries: dict[str, os.stat_result],
    may_link: Callable[[str], bool],
    largest_copy: float,
    is_last_place: bool,
) -> None:
    place, copied = os.path.dirname(os.path.dirname(directory)), 0
    for path, status in sorted(entries.items(), key=lambda entry: entry[1].st_size):
        name = path.removeprefix(f"{place}/")
        kept = os.path.join(directory, name)
        if stat.S_ISLNK(status.st_mode):
            manifest.links[name] = os.readlink(path)
        elif stat.S_ISDIR(status.st_mode):
            manifest.directories.append(name)
        elif stat.S_ISREG(status.st_mode):
            os.makedirs(os.path.dirname(kept), exist_ok=True)
            copied += max(status.st_size, _COPIED_BYTES // 256)  # many small files take as long as a few large ones
            # The hook would part a link of the user's own from the file, along with ours.
            is_link_enough = status.st_nlink == 1 and may_link(path)
            may_copy = status.st_size <= largest_copy
            wants_copy = not is_link_enough or (copied <= _COPIED_BYTES and may_copy)
            if not (wants_copy and _copy(path, kept, by_reference_only=not may_copy)):
                try:
                    os.link(path, kept)
                    manifest.shares_files = True
                    manifest.exposed += [] if is_link_enough else [name]
                except OSError as error:
                    # Across a bind mount, a lower place may do. Elsewhere the file system has no links.
                    if (error.errno == errno.EXDEV and not is_last_place) or not _copy(path, kept, not may_copy):
                        raise
            manifest.files[name] = (status.st_size, status.st_mtime_ns, os.stat(kept).st_mtime_ns)


def _copy(source: str, destination: str, by_reference_only: bool) -> bool:
    """Copy a file, as a reflink if the file system has those. False if only a reflink will do, and it has none."""
    with open(source, "rb") as reader, open(destination, "wb") as writer:
        try:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
        except OSError:
            if by_reference_only:
                os.unlink(destination)
                return False
            _copy_data(reader.fileno(), writer.fileno())
    with contextlib.suppress(OSError):  # a bucket's mount keeps neither modes nor times
        shutil.copystat(source, destination)
    return True


def _copy_data(reader: int, writer: int) -> None:
    """Copy all but the holes, which shutil would fill."""
    size, offset = os.fstat(reader).st_size, 0
    while offset < size:
        try:
            offset = os.lseek(reader, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        end = os.lseek(reader, offset, os.SEEK_HOLE)
        os.lseek(writer, offset, os.SEEK_SET)
        if not (sent := os.sendfile(writer, reader, offset, min(end - offset, _CHUNK))):
            raise OSError(errno.EIO, "a file shrank while it was copied")
        offset += sent
    os.ftruncate(writer, size)


def displace(files: Iterable[str], checkpoint: str, reason: str) -> list[Moved]:
    """Move those of a checkpoint's files aside that exist, on record like any other move."""
    by_directory: dict[str, list[aside.Move]] = {}
    for path in filter(os.path.lexists, files):
        directory, name = os.path.split(path)
        by_directory.setdefault(directory, []).append(aside.Move(name, reason, os.lstat(path).st_ino))
    moved = []
    for directory, moves in by_directory.items():
        # Accelerate takes everything beside its checkpoints for one.
        is_own_home = directory == os.path.dirname(checkpoint) or accelerate.is_named_automatically(checkpoint)
        home = directory if is_own_home else os.path.dirname(directory)
        with aside.locked(home):
            moved += aside.begin(directory, home, moves, []).carry_out()
    return moved


def remove_if_empty(store: str) -> None:
    with contextlib.suppress(OSError):
        if set(os.listdir(store)) <= {".gitignore"}:
            shutil.rmtree(store)


def _clear(directory: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{directory}.json")
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(directory)
    remove_if_empty(os.path.dirname(directory))


def _walk(top: str) -> Iterator[str]:
    yield top
    for directory, inner, files in os.walk(top):
        inner[:] = [name for name in inner if not name.startswith(".stallwatch")]
        yield from (os.path.join(directory, name) for name in inner + files)


def _links_to(paths: Sequence[str], home: str) -> list[str]:
    """List the names such as best.ckpt that lead to a save from its own directory."""
    with os.scandir(home) as entries:
        return [each.path for each in entries if each.is_symlink() and os.path.realpath(each.path) in paths]


def _mark(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns
