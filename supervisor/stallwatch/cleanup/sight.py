"""Who could be using a folder without showing in our /proc."""

import enum
import os
import struct
from typing import NamedTuple

from stallwatch.cleanup.census import boot_time, live_process, read_text
from stallwatch.cleanup.places import Folder

# Any other kind is taken to be shared between hosts: there are too many of those to list.
_LOCAL = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "ramfs", "rootfs", "overlay"}
_HOST_NAMESPACES = {"pid": 0xEFFFFFFC, "ipc": 0xEFFFFFFF}  # fixed inode numbers, in linux/proc_ns.h
_NFS_EXPORTS = "/var/lib/nfs/etab"
_BOOT_TAKES = 120.0  # a tmpfs made this early may be the host's own


class Sight(enum.Enum):
    WHOLE = "this host"
    POD = "another container of this pod"
    HOST = "another container"
    NETWORK = "another host"


class _Mount(NamedTuple):
    root: str
    point: str
    kind: str
    source: str


def sight_of(folder: Folder) -> Sight:
    with folder.opened() as descriptor:
        mount = _mount_of(descriptor)
    if mount is None or not (mount.kind in _LOCAL or _is_container_root(mount)) or _is_exported(folder.path):
        return Sight.NETWORK
    if in_host_namespace("pid") or _is_container_root(mount):
        return Sight.WHOLE
    return _sight_of_tmpfs(mount) if mount.kind == "tmpfs" and mount.root == "/" else Sight.HOST


def in_host_namespace(kind: str) -> bool:
    try:
        return os.stat(f"/proc/self/ns/{kind}").st_ino == _HOST_NAMESPACES[kind]
    except OSError:
        return False


def _is_container_root(mount: _Mount) -> bool:
    return mount.point == "/" and mount.kind in ("overlay", "fuse.fuse-overlayfs")


def _sight_of_tmpfs(mount: _Mount) -> Sight:
    made, first_process = birth_time(mount.point), live_process(1)
    if made and first_process and made >= first_process.started - 0.01:  # both clocks tick coarsely
        return Sight.WHOLE
    if in_host_namespace("ipc"):
        return Sight.HOST
    made_by_runtime = mount.source == "shm"
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return Sight.POD if made_by_runtime or (made and made > boot_time() + _BOOT_TAKES) else Sight.HOST
    return Sight.WHOLE if made_by_runtime else Sight.HOST


def _mount_of(descriptor: int) -> _Mount | None:
    number = read_text(f"/proc/self/fdinfo/{descriptor}").partition("mnt_id:")[2].split()[:1]
    for line in read_text("/proc/self/mountinfo").split("\n"):
        fields = line.split(" ")
        if fields[:1] == number:
            kind, source = fields[fields.index("-", 6) + 1 :][:2]
            return _Mount(fields[3], fields[4], kind, source)
    return None


def _is_exported(path: str) -> bool:
    """On a cluster's head node, /home is a local disk that every other node mounts."""
    exports = [line.split()[0].replace("\\040", " ") for line in read_text(_NFS_EXPORTS).splitlines() if line.strip()]
    return any(f"{os.path.realpath(path)}/".startswith(f"{export.rstrip('/')}/") for export in exports)


def birth_time(path: str) -> float | None:
    """When a file was made, which only statx(2) tells, and for tmpfs only since Linux 5.18."""
    try:
        import ctypes
    except ImportError:  # a Python built without libffi
        return None

    current_folder, no_follow, birth, birth_offset = -100, 0x100, 0x800, 80
    answer = ctypes.create_string_buffer(256)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if not statx or statx(current_folder, os.fsencode(path), no_follow, birth, answer) != 0:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", answer, birth_offset)
    return float(seconds + nanoseconds / 1e9) if struct.unpack_from("I", answer)[0] & birth else None
