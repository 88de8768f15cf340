"""The training thread's side of a rescue: it marks each update, and stands still while its state is saved."""

from __future__ import annotations

import atexit
import ctypes
import os
import re
import sys
import threading
import time

from .. import channel
from . import randomness
from .adapter import Declined
from .boundaries import Boundaries
from .ledger import Ledger

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from .adapter import Adapter
    from .server import RescueServer

_LONGEST_STEP_SECONDS = 10.0  # a rescue waits no longer for the step that is under way
_SUPERVISOR_SECONDS = 10.0  # for it to answer a request; it may have been killed
_SIGNAL_SECONDS = 30.0  # for the SIGTERM that is to follow a rescue
_TAINTS = {
    r"(?i)\bECC\b|uncorrectable|CUDA error(?!: out of memory)": "its GPU has reported an error",
    r"(?i)\bnan\b|non-?finite|not finite|FloatingPointError": "it has failed on a value that is not finite",
}

current: Keeper | None = None
has_declined = False
_watches_uncaught = False


def is_taken() -> bool:
    """Whether the job has given its own way to save, which goes before a framework's."""
    return current is not None and current.adapter.framework == "on_rescue"


def begin(make_adapter: Callable[[], Adapter], step: int) -> None:
    """Keep a training that is about to start, in place of any earlier one. If it cannot be rescued, say why."""
    global current
    end()
    try:
        current = Keeper(make_adapter(), step)
    except Exception as error:
        _report_obstacle(error)


def end() -> None:
    global current
    keeper, current = current, None
    if keeper:
        keeper.close()


def rescue_uncaught() -> None:
    """Rescue after an exception that ends the script, for a loop that has no one call around it."""
    global _watches_uncaught
    if _watches_uncaught:
        return
    _watches_uncaught, report = True, sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        report(kind, error, traceback)
        if current:
            current.after_failure(error)

    sys.excepthook = excepthook


def _report_obstacle(error: Exception) -> None:
    global has_declined
    has_declined = True
    differs = f"this release of the framework differs from those that were tested ({type(error).__name__}: {error})"
    channel.notify("not-rescuable", reason=str(error) if isinstance(error, Declined) else differs[:300])


def _forget_in_child() -> None:
    global current
    keeper, current = current, None
    if keeper:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(keeper))  # torch aborts a forked child that frees a CUDA event
    if keeper and keeper.server:
        keeper.server.forget_in_child()


os.register_at_fork(after_in_child=_forget_in_child)
atexit.register(end)


class Keeper:
    """One training. A fault in its bookkeeping ends the keeping, and never the training."""

    def __init__(self, adapter: Adapter, step: int) -> None:
        self.adapter, self.ledger = adapter, Ledger()
        self.ledger.identify(adapter)
        self.boundaries: Boundaries | None = None
        self.server: RescueServer | None = None
        self.step, self.step_seconds, self.stepped_at = step, 0.0, time.monotonic()
        self.losses: list[Any] = []  # since the last boundary
        self.problem: Declined | None = None  # stands for the rest of the training
        self.is_updating = self.is_saving = self.is_paused = self.is_ending = False
        self._lock = threading.RLock()  # quicker to take by itself than through the condition
        self._changed = threading.Condition(self._lock)
        self._is_wanted = self._is_locked = self._is_failing = False
        self._rounds = 0  # of rescues that have ended
        self._settled_step: int | None = None  # of the last rescue, which need not be tried again
        self._signal_due = 0.0
        self._encoder = randomness.Encoder()

    def before_update(self) -> None:
        if self.is_updating or self.problem:
            return
        if self.adapter.world > 1 or self.adapter.writers != "one":  # the record is of use only to a peer
            self.guard(lambda: self._record(self.step + 1, False))
        self._enter()
        if self.boundaries:
            self.guard(self.boundaries.begin_update)

    def after_update(self, step: int) -> None:
        """Mark the end of a step: the weights, the optimizer and the framework's counters agree."""
        if self.problem:
            return
        now, losses = time.monotonic(), self.losses
        self.step_seconds, self.stepped_at, self.losses = now - self.stepped_at, now, []
        self._mark(step, losses)
        if self.server is None:
            self.serve()

    def refresh(self) -> None:
        """Mark the same step's end again, after something that may draw random numbers or change the counters."""
        latest = self.boundaries and self.boundaries.latest
        if latest and not (self.is_updating or self.problem):
            self._enter()
            self._mark(self.step, latest.losses)

    def pause_if_wanted(self) -> None:
        """Stand still, if a rescue waits for the end of this step."""
        if self._is_wanted or self._signal_due:
            with self._changed:
                self._stand_while(lambda: self._is_wanted)

    def after_backward(self, loss: Any) -> None:
        """Do what need not wait for the update, while the GPU is busy."""
        self.note_loss(loss)
        if self.boundaries and not (self.is_updating or self.problem):
            self.guard(self.boundaries.note_optimizers)

    def note_loss(self, loss: Any) -> None:
        if hasattr(loss, "is_floating_point") and len(self.losses) < 1024:
            self.losses.append(loss.detach() if loss.requires_grad else loss)

    def serve(self) -> None:
        from .server import RescueServer

        self.guard(lambda: setattr(self, "server", RescueServer(self)))

    def give_up(self, error: Exception) -> None:
        self.problem = error if isinstance(error, Declined) else Declined(f"its steps could not be followed: {error}")
        _report_obstacle(error)

    def after_failure(self, error: BaseException) -> None:
        """Ask for a rescue before an exception takes the state with it."""
        text = f"{type(error).__name__}: {error}"
        is_meant = isinstance(error, SystemExit) and not error.code
        if is_meant or re.match(r"\w*(Pruned|TunerExit)", text):
            return
        taint = next((reason for pattern, reason in _TAINTS.items() if re.search(pattern, text)), None)
        self.problem, self._is_failing = Declined(taint, tainted=True) if taint else self.problem, True
        self.request()

    def request(self) -> None:
        """Ask the supervisor for a rescue, and wait until it is over."""
        until, rounds = time.monotonic() + _SUPERVISOR_SECONDS, self._rounds
        if self.server is None or self._settled_step == self.step:
            return
        if not self._is_wanted:
            self.server.announce("rescue-me")
        with self._changed:
            while self._rounds == rounds and (self._is_wanted or time.monotonic() < until):
                self._changed.wait(0.2)

    def is_held(self) -> bool:
        return self._is_wanted

    def hold(self, is_open: Callable[[], bool]) -> None:
        """Let the step that is under way end, if it does so soon, and admit no further update."""
        with self._changed:
            if not is_open():
                return
            self._is_wanted, self._is_locked = True, not self.adapter.pauses_at_boundary
            patience = min(3 * self.step_seconds + 1.0, _LONGEST_STEP_SECONDS)
            until = max(self.stepped_at + patience, time.monotonic() + (1.0 if self.is_updating else 0.1))
            self._changed.wait_for(lambda: self.is_paused or self._is_failing, until - time.monotonic())
            self._is_locked = self._is_wanted
        while self.boundaries and not self.boundaries.is_caught_up() and time.monotonic() < until + 1.0:
            time.sleep(0.01)

    def release(self, final: bool = False, settled: bool = True) -> None:
        """End a hold. If it is `final`, the training waits for the SIGTERM that follows."""
        with self._changed:
            self._is_wanted = self._is_locked = False
            self._signal_due = time.monotonic() + _SIGNAL_SECONDS if final else 0.0
            if settled:
                self._settled_step, self._rounds = self.step, self._rounds + 1
            self._changed.notify_all()

    def after_sigterm(self) -> None:
        with self._changed:
            self._signal_due = 0.0
            self._changed.notify_all()

    def awaits_sigterm(self) -> bool:
        return time.monotonic() < self._signal_due

    def close(self) -> None:
        """End the keeping. What follows a training may change the weights, so a rescue that is under way goes first."""
        try:
            if self._is_locked:
                self.pause_if_wanted()
        finally:
            self.problem = self.problem or Declined("its training has ended")
            if self.server:
                self.server.close()
            self.ledger.close()
            self.adapter.close()

    def _enter(self) -> None:
        with self._lock:
            if self._is_locked or self._signal_due:
                self._stand_while(lambda: self._is_locked)
            self.is_updating = True

    def _stand_while(self, condition: Callable[[], bool]) -> None:
        self.is_paused = True
        self._changed.notify_all()
        try:
            while condition() or self.awaits_sigterm():
                self._changed.wait(0.2)
        finally:
            self.is_paused = False

    def _mark(self, step: int, losses: list[Any]) -> None:
        try:
            self.boundaries = self.boundaries or Boundaries(self.adapter)
            self._record(step, True, self.boundaries.add(step, losses).random_state)
        except Exception as error:
            self.give_up(error)
        self.step, self.is_updating = step, False

    def _record(self, step: int, is_final: bool, state: randomness.RandomState | None = None) -> None:
        adapter = self.adapter
        is_shared = adapter.writers == "one" and adapter.world > 1  # another rank may write this one's random state
        if state or is_shared:
            state = state or randomness.capture()
            state["epoch"] = adapter.epoch_random_state()
        if state and is_shared:
            self.ledger.add(step, is_final, *self._encoder.encode(state))
        else:
            self.ledger.add(step, is_final)

    def guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.give_up(error)
