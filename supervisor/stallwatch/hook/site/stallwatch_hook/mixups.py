"""Holds the job before the checkpoint that it was given reaches another training, and has the supervisor stop it.

A resume argument or $STALLWATCH_CHECKPOINT names one training's state, but every turn of a loop over folds can see it.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time

from . import channel, frames, imports, offers, optimizers, overwrites, ranks, script, stores
from .stores import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

    _Stack = list[tuple[CodeType, int]]  # outermost first

_HOLD_SECONDS = 60  # for the supervisor, which may have been killed or paused
_MAX_LOADS = 64


class GivenCheckpoint:
    """Follows what one process does with the checkpoint."""

    def __init__(self, path: str, is_argument: bool) -> None:
        self._path, self._is_argument = os.path.realpath(path), is_argument
        self._first_loads: list[tuple[_Stack, int]] = []  # before it trained, each with the id of the state
        self._saves = 0
        self._save_stack: _Stack = []
        self._began: tuple[int, int] | None = None  # the work done at the first load
        self._read_at: tuple[int, int] | None = None  # and at the latest read of a state file, if that was of this one
        self._has_held = False

    def on_read(self, path: str) -> None:
        """Note that the file at this real path is opened for reading."""
        is_own_save = self._began is None and overwrites.has_written(path)  # as when it is copied to a best model
        self._read_at = self._work() if is_within(path, self._path) and not is_own_save else None
        if self._read_at and self._is_argument:  # with the variable, a fold may just look at whose it is
            self.on_load(None)

    def on_load(self, state: object) -> None:
        if self._read_at is None:
            return
        stack = frames.places(sys._getframe())[::-1]
        if self._began is None:
            self._began = self._work()
            self._check_earlier_processes()
        if self._work() == self._began:
            self._first_loads = [*self._first_loads, (stack, id(state))][-_MAX_LOADS:]
            return
        training = optimizers.place[::-1] if optimizers.steps > self._began[0] else self._save_stack
        for first, first_state in self._first_loads:
            site = _within_shared_call(first, training)
            if stack[-len(site) :] == site and (self._read_at == self._work() or id(state) == first_state):
                self._hold(f"the job has trained on from {self._path}, and is loading it again at {_name_of(site)}")

    def on_save(self, path: str) -> None:
        is_first = self._began is not None and self._saves == self._began[1]
        self._saves, self._save_stack = self._saves + 1, frames.places(sys._getframe())[::-1]
        if is_first and self._is_of_finished_training(os.path.realpath(path)):
            self._hold(f"the job has loaded {self._path}, and is about to save {path}, which is of an earlier training")

    def _work(self) -> tuple[int, int]:
        return optimizers.steps, self._saves

    def _is_of_finished_training(self, path: str) -> bool:
        saves = [os.path.realpath(each) for each in os.environ.get("STALLWATCH_FINISHED", "").splitlines()]
        homes = [os.path.dirname(each) for each in saves]
        # Trainings that share a directory are told apart only by whole names.
        places = [save if is_within(self._path, home) else home for save, home in zip(saves, homes)]
        return any(is_within(path, place) and not is_within(self._path, place) for place in places)

    def _check_earlier_processes(self) -> None:
        """Hold a script that takes the argument after the same script, with other words, has trained from it."""
        if not self._is_argument or ranks.rank():
            return
        name, directory, key = script.own_name(), os.path.dirname(self._path), os.environ.get("STALLWATCH_STORE", "")
        marks = os.path.join(stores.PREVIOUS, f"trained-{os.environ['STALLWATCH_JOB']}-{name}")
        own, pid = f"{int.from_bytes(offers.signature('', name).encode(), 'big') % 1000003:x}", os.getpid()
        folders = (os.path.join(each, stores.PREFIX + key, marks) for each in stores.ancestors(directory))
        if any(set(os.listdir(folder)) - {own} for folder in folders if os.path.isdir(folder)):
            self._hold(f"one call of {name} has trained on from {self._path}, and another is loading it")

        def mark_if_trained() -> None:
            if self._work() != self._began:
                offers.mark_end(directory, key, os.path.join(marks, own), pid)

        atexit.register(mark_if_trained)

    def _hold(self, reason: str) -> None:
        if not self._has_held:
            self._has_held = True
            channel.notify("mixed-up", reason=reason)
            time.sleep(_HOLD_SECONDS)


def follow() -> GivenCheckpoint | None:
    """Begin to follow the checkpoint, if the job was given one."""
    how, path = os.environ.get("STALLWATCH_GIVEN", "").partition(" ")[::2]
    path = path or os.environ.get("STALLWATCH_CHECKPOINT", "")
    if not (how and path):
        return None
    given = GivenCheckpoint(path, how == "argument")
    if how == "variable":
        imports.after_import("torch.nn.modules.module", lambda module: _watch_loads(module.Module, given))
    return given


def _watch_loads(owner: Any, given: GivenCheckpoint) -> None:
    load = owner.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        given.on_load(state_dict)
        return load(self, state_dict, *args, **kwargs)

    owner.load_state_dict = load_state_dict


def _within_shared_call(load: _Stack, training: _Stack) -> _Stack:
    """Cut the stack of a load to the job's innermost call that both loaded and trained."""
    parting = next((n for n, (one, other) in enumerate(zip(load, training)) if one != other), 0)
    return load[next((n for n in range(parting, -1, -1) if frames.is_jobs(load[n][0])), 0) :]


def _name_of(site: _Stack) -> str:
    code, line = site[0]
    return f"{os.path.basename(code.co_filename)}:{line}"
