"""Learns from the job's commands, events and output where it saves, and whether it can resume."""

import contextlib
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from stallwatch.checkpoints import arguments, writes
from stallwatch.checkpoints.arguments import mentions_resume, reads_checkpoint_variable
from stallwatch.checkpoints.discovery import (
    directories_in_command,
    directory_of_described_save,
    directory_of_written_file,
    place_of_save,
    saves_in_log,
)
from stallwatch.checkpoints.names import NUMBERED_SAVE, is_state_file
from stallwatch.checkpoints.stages import Stages
from stallwatch.model.events import Event
from stallwatch.model.job import Job
from stallwatch.model.policy import Policy
from stallwatch.model.run import Run
from stallwatch.model.saves import WrittenPath
from stallwatch.model.updates import Update
from stallwatch.system import mounts

_MAX_DIRECTORIES = 16
_MAX_COUNTERS = 32
_MAX_SCRIPTS, _MAX_EARLIER_SCRIPTS = 4096, 32
_LOG_HINT_BYTES, _LINE_BYTES = 32 << 10, 1 << 10


class _Hint(NamedTuple):
    """A way to find checkpoint directories. It may touch the disk, so it is called off the loop's thread."""

    directories: Callable[[], Iterable[str | None]]
    is_save: bool = False


class SaveTracker:
    """Keeps the run's checkpoint directories and its history of saves up to date."""

    def __init__(self, job: Job, policy: Policy, run: Run, say_once: Callable[[str], None]) -> None:
        self._job, self._run, self._settings, self._say_once = job, run, policy.checkpoints, say_once
        self._history, self._history_lock, self._history_changed = run.saves, threading.Lock(), False
        self._cwd, self._discovers = job.cwd, self._settings.dir == "auto"
        first = job.attachment or job
        self._hints = deque([_Hint(partial(self._read_command, first.command, first.cwd))], maxlen=256)
        if not self._discovers:
            run.checkpoint_dirs = [os.path.abspath(os.path.join(job.cwd, os.path.expanduser(self._settings.dir)))]
        self.can_resume = bool(self._settings.resume_args) or mentions_resume(job.command) or not job.command
        self.found_save = False  # in a directory that no scan has seen yet
        self.stages = Stages()
        self._running: dict[tuple[str, int], str] = {}  # the checksums of the attempt's outermost scripts
        self._ended: list[str] = []
        self._ended_before: dict[str, list[str]] = {}
        self._trainers: dict[tuple[str, int], str] = {}  # the directory of each process's latest trainer
        self._returned: dict[tuple[str, int], str] = {}  # the same, if that has returned
        self._unfinished: dict[int, bytes] = {}  # each channel's last line: an unbuffered print writes word by word

    def begin_attempt(self) -> None:
        self.stages.begin_attempt()
        self._running, self._ended, self._ended_before = {}, [], {}
        self._trainers, self._returned, self._unfinished = {}, {}, {}

    def learn(self, update: Update) -> bool:
        """Pick up what an update says of checkpoints and of resuming. True if the journal should be saved."""
        cwd, history = self._cwd, self._history
        if update.mounts and update.mounts != history.mounts:
            history.mounts, self._history_changed = update.mounts, True
            self._hints.append(_Hint(partial(map, directory_of_written_file, self._literal_paths())))
        for event in update.events:
            self._learn_event(event)
        for command, folder in update.commands:
            self.can_resume |= mentions_resume(command)
            self._hints.append(_Hint(partial(self._read_command, command, folder or cwd)))
        if update.written_files:
            self._hints.append(_Hint(partial(map, directory_of_written_file, update.written_files), is_save=True))
            for path in filter(is_state_file, update.written_files):
                self.note_written(WrittenPath(path))
        for output in update.output:
            text = self._unfinished.get(output.channel, b"") + output.data[-_LOG_HINT_BYTES:]
            self._unfinished[output.channel] = text[-_LINE_BYTES:].replace(b"\r", b"\n").rpartition(b"\n")[2]
            if b"/" in text and any(word in text.lower() for word in (b"sav", b"writ", b"wrote")):
                self._hints.append(_Hint(partial(self._read_log, text.decode(errors="replace")), is_save=True))
        changed, self._history_changed = self._history_changed, False
        return changed

    def follow_hints(self) -> None:
        """Add the directories that the hints lead to."""
        known = self._run.checkpoint_dirs
        # A scan and a choice may both be here. A hint stays until it is followed, so that neither misses it.
        for hint in list(self._hints):
            for theirs in filter(None, hint.directories()):
                directory = mounts.to_ours(theirs, self._history.mounts)
                if self._discovers and directory and directory not in known:
                    self.found_save |= hint.is_save
                    known.append(directory)
                    # The first few came from the command line; of the rest, the newest are the likeliest.
                    del known[_MAX_DIRECTORIES // 2 : -_MAX_DIRECTORIES // 2]
            with contextlib.suppress(ValueError):
                self._hints.remove(hint)

    def is_neighbours(self, path: str) -> bool:
        """Whether the hook would have seen the job write this file, and has seen none of that name in any folder."""
        history, (directory, name) = self._history, os.path.split(path)
        if not (history.sees_first_rank and is_state_file(name)) or NUMBERED_SAVE.search(os.path.basename(directory)):
            return False
        own = {re.sub(r"[\d.#]", "", os.path.basename(each.pattern)) for each in history.written}
        return re.sub(r"[\d.#]", "", name) not in own

    def warn_unless_resumable(self) -> None:
        if not self.can_resume and self._run.attempt_count == 1:
            self._say_once(
                "The job has saved something, but stallwatch sees no way to resume it. If it has checkpoints and does "
                "not find them itself, give --resume-args '--your-flag {checkpoint}', or read $STALLWATCH_CHECKPOINT."
            )

    def _learn_event(self, event: Event) -> None:
        history = self._history
        self._follow_scripts(event)
        self._follow_trainers(event)
        if event.event == "hello" and not history.has_hook:
            history.has_hook = self._history_changed = True
        elif event.event == "reads-checkpoint":
            self.can_resume = history.reads_variable = True
        elif event.event == "trainer" and event.directory:
            self.can_resume |= self._settings.auto_resume
            self.stages.note_directory(event.directory)
            self.note_written(WrittenPath(event.directory, is_directory=True))
            self._hints.append(_Hint(partial(list, [event.directory])))
        elif event.event in ("optimizer", "goodbye") and event.step:
            self.stages.note_step()
            if event.event == "optimizer" and event.rank == 0 and not history.sees_first_rank:
                history.sees_first_rank = self._history_changed = True
        elif event.event == "saved" and event.path:
            self._learn_save(event, event.path)
        elif event.event == "counted" and event.path and event.path not in history.counters:
            history.counters, self._history_changed = [*history.counters, event.path][-_MAX_COUNTERS:], True
        elif event.event in ("loaded", "resumed") and event.reason != "finished":
            history.resumes = self._history_changed = True
            if history.protected:
                history.protected.loaded = True
            else:
                history.continues_earlier = True

    def _follow_trainers(self, event: Event) -> None:
        """Count a trainer that has returned as an earlier training once the next begins. Its saves may not show it."""
        history, process = self._history, (event.host, event.pid)
        if event.event == "trained" and event.step and process in self._trainers:
            self._returned[process] = self._trainers[process]
        elif event.event == "trainer" and event.directory and len(self._trainers) < _MAX_SCRIPTS:
            self._trainers[process], before = event.directory, self._returned.pop(process, event.directory)
            ours = before != event.directory and mounts.to_ours(before, history.mounts)
            if ours and ours not in history.earlier_trainings:
                history.earlier_trainings = [*history.earlier_trainings, ours][-_MAX_EARLIER_SCRIPTS:]
                self._history_changed = True

    def _follow_scripts(self, event: Event) -> None:
        """Note which scripts had ended well before the one that saves began. Its checkpoint is not theirs."""
        process = (event.host, event.pid)
        if event.event == "hello" and event.script and len(self._ended_before) < _MAX_SCRIPTS:
            self._running[process], self._ended_before[event.script] = event.script, self._ended
        elif event.event == "goodbye" and (script := self._running.pop(process, None)) and event.how == "clean":
            self._ended = [*self._ended, script][-_MAX_EARLIER_SCRIPTS:]
        elif event.event == "saved" and (earlier := self._ended_before.get(event.script.partition(":")[0])):
            self._history.earlier_scripts = earlier

    def _learn_save(self, event: Event, path: str) -> None:
        """The event's name says how the path is written. With none, it is by a framework's save function."""
        stage = arguments.stage_of(self._job.command, [line.split("\0") for line in event.command])
        hooked = event.name not in ("mkdir", "copy")
        written = WrittenPath(path, stage=stage, script=event.script, hooked=hooked, is_directory=event.name == "copy")
        written.occasion = event.reason if hooked else ""
        self.note_written(written)
        # What plain Python writes before the first step is more likely a download.
        has_trained = bool(self._run.attempts and self._run.attempts[-1].first_step_at)
        is_save = not event.name or has_trained or path.endswith(".distcp")
        is_described = fnmatchcase(os.path.basename(path), self._settings.glob or "")
        if is_save and (place := directory_of_described_save(path) if is_described else place_of_save(path)):
            self._hints.append(_Hint(partial(list, [place]), is_save=True))
            self.warn_unless_resumable()

    def note_written(self, path: WrittenPath) -> None:
        path.attempt = max(self._run.attempt_count - 1, 0)
        with self._history_lock:
            before = self._history.written
            self._history.written = after = writes.with_path(before, path)
            self._history_changed |= after[-1] not in before

    def _literal_paths(self) -> list[str]:
        return [each.pattern.replace("#", "0") for each in self._history.written]

    def _read_log(self, text: str) -> list[str]:
        found = saves_in_log(text, self._cwd)
        for path, directory in found:
            self.note_written(WrittenPath(path, is_directory=path == directory))
        return [each.directory for each in found]

    def _read_command(self, command: Sequence[str], cwd: str) -> list[str]:
        if not (self.can_resume and self._history.reads_variable) and reads_checkpoint_variable(command, cwd):
            self.can_resume = self._history.reads_variable = True
        return directories_in_command(command, cwd)
