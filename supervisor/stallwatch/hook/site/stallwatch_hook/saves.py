"""Tells the supervisor of the checkpoints that the job writes and reads, which shows where they are and whose."""

from __future__ import annotations

import os
import sys
import time

from . import calls, channel, frames, imports, occasions, offers, optimizers, overwrites, stores

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .mixups import GivenCheckpoint

_MAX_PER_SECOND = 40  # a job may save a dataset as a million tensors
_MAX_FRAMES = 16  # the outermost
_MAX_ALIKE = 2  # two names show which of their numbers change
_MAX_COUNTERS = 16
_MAX_COMMANDS, _MAX_COMMAND_LENGTH = 6, 4000
_NO_DIGITS = dict.fromkeys(b"0123456789")
_SUFFIXES = (
    ".pt",
    ".pth",
    ".th",
    ".ckpt",
    ".bin",
    ".pkl",
    ".pickle",
    ".tar",
    ".state",
    ".chkpt",
    ".safetensors",
    ".distcp",
    ".metadata",
)
# Models in formats that the supervisor does not read. It only keeps them from a restart that begins again.
_OTHER_SUFFIXES = (".keras", ".h5", ".hdf5", ".pdparams", ".pdopt", ".msgpack", ".flax", ".nemo", ".joblib", ".eqx")
_MODEL_WORDS = ("checkpoint", "ckpt", "snapshot", "model", "weights")
_SAVE_WORDS = ("checkpoint", "ckpt", "chkpt", "snapshot", "save", "step", "iter", "update", "ep", "last", "latest")
_COPIERS = ("cp", "mv", "rsync")

# The protected checkpoint or, in a new run, the directory of the last run's. Reading it shows that the job resumes.
_checkpoint = (os.environ.get("STALLWATCH_CHECKPOINT") or os.environ.get("STALLWATCH_EARLIER_DIR", "")).rstrip("/")
_has_loaded = False
_given: GivenCheckpoint | None = None
_reported: dict[tuple[str, str], str] = {}  # in this second: each path and how it was written, with its kind
_second = 0
_last_saved: dict[str, str] = {}  # by name, until it is read: a job tests its best model once it has trained
_counters: set[str] = set()  # files such as iter.txt, which go with a checkpoint


def install() -> None:
    global _given
    offers.offer_own_checkpoint()
    if os.environ.get("STALLWATCH_GIVEN"):
        from . import mixups

        _given = mixups.follow()
    calls.on_audit("open", _on_open)
    calls.on_audit("os.mkdir", lambda path, _, descriptor: _on_new_name(path, descriptor, "mkdir"))
    calls.on_audit("os.rename", _on_rename)
    calls.on_audit("os.link", lambda _, target, __, descriptor: _on_new_name(target, descriptor, "link"))
    calls.on_audit("os.system", lambda command: _on_command([command]))
    calls.on_audit("subprocess.Popen", lambda _, command, *__: _on_command(command))
    imports.after_import("torch.serialization", _watch_torch_save)
    imports.after_import("safetensors", _watch_safetensors)


def _on_open(target: Any, mode: str | None, flags: int) -> None:
    if isinstance(target, int):
        return
    name = os.fsdecode(target)
    if flags & os.O_ACCMODE == os.O_RDONLY:
        if _checkpoint and (_given or not _has_loaded) and (name == _checkpoint or _is_state_file(name)):
            _note(name, "read")
        if _last_saved.pop(os.path.basename(name), None):
            channel.notify("reloaded", frames=_outer_frames(frames.places(sys._getframe())))
    elif _is_state_file(name) or _is_other_model(name):
        # With no mode it is os.open, whose path may be relative to a descriptor.
        _note(name, "open", truncates=bool(mode and flags & os.O_TRUNC))
    elif len(_counters) < _MAX_COUNTERS and name not in _counters and _may_be_counter(os.path.basename(name).lower()):
        _counters.add(name)
        channel.notify("counted", path=os.path.abspath(name))


def _may_be_counter(name: str) -> bool:
    return name.translate(_NO_DIGITS) == name and any(word in name for word in ("iter", "epoch", "step"))


def _is_state_file(name: str) -> bool:
    stem = name.rstrip("0123456789")  # as in model.pth.tar-3
    return name.endswith(_SUFFIXES) or (stem.endswith(("-", "_")) and stem[:-1].endswith(_SUFFIXES))


def _is_other_model(path: str) -> bool:
    stem, suffix = os.path.splitext(os.path.basename(path).lower())
    is_named = suffix in ("", ".zip", ".npz") and any(word in stem for word in _MODEL_WORDS)
    return suffix in _OTHER_SUFFIXES or (is_named and stem not in ("checkpoint", "last_checkpoint"))  # pointers


def _on_rename(source: Any, target: Any, _: int | None, descriptor: int | None) -> None:
    _on_new_name(target, descriptor, "rename")
    name = os.fsdecode(target)
    if descriptor in (None, -1) and _is_state_file(name) and os.fsdecode(source) != name and _is_jobs(name):
        overwrites.before_replacing(os.path.realpath(name), has_resumed=_has_loaded)


def _on_new_name(target: Any, descriptor: int | None, how: str) -> None:
    name = os.fsdecode(target)
    if descriptor in (None, -1) and (_is_state_file(name) or name.endswith(_OTHER_SUFFIXES) or _may_be_a_save(name)):
        _note(name, how)


def _on_command(command: Any) -> None:
    """Note where a plain `cp` goes: jobs save to a local disk, and have the file copied."""
    words = [word for part in command for word in os.fsdecode(part).split()]
    words = words[2:] if words[1:2] == ["-c"] else words
    if len(words) > 2 and os.path.basename(words[0]) in _COPIERS:
        _note(words[-2] if words[-1] == "&" else words[-1], "copy")


def _may_be_a_save(directory: str) -> bool:
    name = os.path.basename(directory.rstrip("/")).lower()
    return name.isdigit() or any(word in name for word in _SAVE_WORDS)


def _is_jobs(name: str) -> bool:
    return "://" not in name and "/.stallwatch" not in f"/{name}"


def _note(name: str, how: str, truncates: bool = False) -> None:
    if not _is_jobs(name):
        return
    try:
        if how == "read":
            path = os.path.realpath(name)
            if not _has_loaded:
                _report_load(path)
            if _given:
                _given.on_read(path)
            return
        if _given and how != "mkdir":
            _given.on_save(os.path.abspath(name))
        _report_save(os.path.abspath(name), how)
        if truncates:
            overwrites.before_truncating(os.path.realpath(name), _has_loaded, may_keep=not _is_other_model(name))
    except Exception as error:  # the save goes on as it would have
        if channel.from_signal_handler(error):
            raise


def _report_load(path: str) -> None:
    global _has_loaded
    is_checkpoint = stores.is_within(path, os.path.realpath(_checkpoint))
    if is_checkpoint and not overwrites.has_written(path) and os.path.exists(path):
        _has_loaded = True
        channel.notify("loaded", checkpoint=_checkpoint)


def _report_save(path: str, how: str) -> None:
    global _second
    if _second != int(time.monotonic()):
        _second = int(time.monotonic())
        _reported.clear()
    kind = os.path.join(os.path.dirname(path), os.path.basename(path).translate(_NO_DIGITS))
    alike = {other for (other, _), its_kind in list(_reported.items()) if its_kind == kind} - {path}
    if len(_reported) < _MAX_PER_SECOND and len(alike) < _MAX_ALIKE and (path, how) not in _reported:
        _reported[path, how] = kind
        if len(_last_saved) >= _MAX_PER_SECOND:
            _last_saved.pop(next(iter(_last_saved)), None)
        _last_saved[os.path.basename(path)] = path
        channel.notify(
            "saved",
            path=path,
            name=how,
            script=os.environ.get(offers.SIGNATURE_VARIABLE, ""),
            command=_command_lines(),
            reason=occasions.of_save(),
            frames=_outer_frames(frames.places(sys._getframe())),
            step_frames=_outer_frames(optimizers.place),
            **optimizers.describe(),
        )


def _outer_frames(places: list[Any]) -> list[dict[str, object]]:
    return frames.describe(places[-_MAX_FRAMES:])


def _command_lines() -> list[str]:
    """Return this process's arguments and those of the job's processes above it, each joined by NUL."""
    lines, pid = ["\0".join(getattr(sys, "argv", []))], os.getppid()
    try:
        while len(lines) < _MAX_COMMANDS:
            with open(f"/proc/{pid}/cmdline", "rb") as command, open(f"/proc/{pid}/stat", "rb") as status:
                line, pid = os.fsdecode(command.read()), int(status.read().rpartition(b")")[2].split()[1])
            if "job-output-relay" in line:
                break
            lines.append(line.rstrip("\0"))
    except OSError:  # the top of a container
        pass
    return [line[:_MAX_COMMAND_LENGTH] for line in lines]


def _note_native_save(target: Any, truncates: bool) -> None:
    """Note a file that native code is about to write, unseen by the audit hook, or that is open already."""
    is_path = isinstance(target, (str, bytes, os.PathLike))
    name = target if is_path else getattr(target, "name", None)
    if isinstance(name, (str, bytes, os.PathLike)) and not os.fsdecode(name).startswith("<"):
        _note(os.fsdecode(name), "", truncates=truncates and is_path)


def _watch_torch_save(module: Any) -> None:
    # torch.save calls this check first. It stays the same object, and no frame of ours is there while it writes.
    check = module._check_save_filelike

    def check_save_filelike(file: Any) -> Any:
        _note_native_save(file, truncates=True)
        return check(file)

    module._check_save_filelike = check_save_filelike


def _watch_safetensors(module: Any) -> None:
    serialize = module.serialize_file
    writes_in_place = tuple(map(int, module.__version__.split(".")[:2])) < (0, 8)  # later ones rename a new file

    def serialize_file(*args: Any, **kwargs: Any) -> Any:
        _note_native_save(args[1] if len(args) > 1 else kwargs.get("filename"), writes_in_place)
        return serialize(*args, **kwargs)

    module.serialize_file = serialize_file
