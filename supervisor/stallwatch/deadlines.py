"""Runs calls that may never return (a network file system, a driver, a dying process) where they can be abandoned."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Task(Generic[T]):
    """One call on a daemon thread. The standard executors would not do: they are joined at exit."""

    def __init__(self, call: Callable[[], T]) -> None:
        self.value: T | None = None
        self.problem: str | None = "did not answer in time"
        self.seconds = 0.0
        self._started = time.monotonic()
        self._done = threading.Event()
        try:
            threading.Thread(target=self._run, args=(call,), daemon=True).start()
        except RuntimeError as error:  # out of threads
            self.problem = str(error)
            self._done.set()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    @property
    def age(self) -> float:
        return time.monotonic() - self._started

    def wait(self, limit: float) -> T | None:
        """The value, or None if the call failed or is not done `limit` seconds after its start."""
        self._done.wait(max(0.0, self._started + limit - time.monotonic()))
        return self.value

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self.value = call()
            self.problem = None
        except Exception as error:
            self.problem = f"{type(error).__name__}: {error}"
        self.seconds = time.monotonic() - self._started
        self._done.set()


class Chore(Generic[T]):
    """A repeated call of which at most one is under way, so that one that hangs does not pile up threads."""

    def __init__(self, call: Callable[[], T]) -> None:
        self.problem: str | None = None
        self._call = call
        self._task: Task[T] | None = None
        self._began = float("-inf")
        self._cost = 0.0

    @property
    def busy(self) -> bool:
        return self._task is not None

    def begin_every(self, interval: float, longest: float | None = None) -> None:
        """Begin a call if one is due. A costly one is made more rarely, down to once in `longest` seconds."""
        spacing = max(interval, min(10 * self._cost, longest or interval))
        if self._task is None and time.monotonic() - self._began >= spacing:
            self._began = time.monotonic()
            self._task = Task(self._call)

    def collect(self, patience: float = 0.0) -> T | None:
        """The value of a call that has ended, once. Waits until the call is `patience` seconds old, at most."""
        task = self._task
        if task and patience:
            task.wait(patience)
        if task is None or not task.done:
            return None
        self._task, self._cost, self.problem = None, task.seconds, task.problem
        return task.value
