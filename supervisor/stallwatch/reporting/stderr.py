"""Writing to a stderr that may be closed, full or non-blocking, without ever making the caller wait."""

import contextlib
import os
import select
import signal
import sys
import termios
import threading
from collections import deque
from collections.abc import Callable

_BACKLOG = 256  # messages


class StderrWriter:
    """When the reader falls behind, the oldest messages go: the last ones say how the run ended."""

    def __init__(self, describe_loss: Callable[[int], str]) -> None:
        self.mid_line = False
        self.dropped = 0
        self._describe_loss = describe_loss
        self._unreported = 0
        self._backlog: deque[str] = deque()
        self._changed = threading.Condition()
        self._writing = False
        self._thread: threading.Thread | None = None

    def write(self, message: str) -> None:
        with self._changed:
            if len(self._backlog) == _BACKLOG:
                self._backlog.popleft()
                self._count_loss()
            self._backlog.append(message)
            self._changed.notify_all()
            if self._thread is None:
                # A host that is out of threads gets another try with the next message.
                with contextlib.suppress(RuntimeError):
                    thread = threading.Thread(target=self._drain, name="stderr", daemon=True)
                    thread.start()
                    self._thread = thread

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog and not self._writing, timeout)

    def _count_loss(self) -> None:
        self.dropped += 1
        self._unreported += 1

    def _drain(self) -> None:
        # Under `stty tostop`, a write from the background would otherwise suspend the whole supervisor.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU, signal.SIGPIPE})
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._backlog)
                self._writing = True
                message, lost = self._backlog.popleft(), self._unreported
            if lost:
                message = self._describe_loss(lost) + message
            if self.mid_line:
                message, self.mid_line = "\n" + message, False
            written = _write_all(message)
            with self._changed:
                if written:
                    self._unreported -= lost
                else:
                    self._count_loss()


def _write_all(message: str) -> bool:
    if sys.__stderr__ is None:
        return False  # it was closed at the start, so descriptor 2 may by now be some other file
    if _is_raw_terminal():
        message = message.replace("\n", "\r\n")
    rest = message.encode(sys.__stderr__.encoding, "backslashreplace")
    while rest:
        try:
            rest = rest[os.write(2, rest) :]
        except BlockingIOError:
            select.select([], [2], [])
        except OSError:
            return False
    return True


def _is_raw_terminal() -> bool:
    try:
        return not termios.tcgetattr(2)[1] & termios.OPOST
    except termios.error:
        return False
