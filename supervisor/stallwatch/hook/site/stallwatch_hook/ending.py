"""Knows whether and how the script has ended. An exit status comes too late: shutdown itself can hang or abort."""

from __future__ import annotations

import atexit
import os
import sys

from . import channel, frames, imports, optimizers, ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, NoReturn

_script: FrameType | None = None  # the main thread's outermost frame
_has_spoken = False
_exit_code: object = ...  # what sys.exit was last given


def install() -> None:
    atexit.register(_at_last_exit)  # the first registered runs last
    imports.after_import("threading", _speak_first)
    if sys.getprofile() is None:
        sys.setprofile(_catch_script)
    exit_softly, exit_at_once = sys.exit, os._exit

    def exit(status: object = None, /) -> NoReturn:
        global _exit_code
        _exit_code = status
        exit_softly(status)  # type: ignore[arg-type]

    def _exit(status: int) -> NoReturn:
        try:
            _say_goodbye("clean" if status == 0 else "error")
        finally:
            exit_at_once(status)

    # Pickle finds a function by these names.
    exit.__module__, exit.__qualname__ = "sys", "exit"
    _exit.__module__, _exit.__qualname__ = "os", "_exit"
    sys.exit, os._exit = exit, _exit


def _speak_first(threading: Any) -> None:
    """The job's own exit handlers can abort. This one is registered after them all, so it runs before them."""
    threading._register_atexit(atexit.register, _at_exit)


def forget() -> None:
    global _script, _has_spoken
    _script, _has_spoken = None, False


def _catch_script(frame: FrameType, event: str, _: object) -> None:
    global _script
    if frame.f_back is None and frame.f_code.co_name in ("<module>", "_run_module_as_main"):
        _script = frame
        sys.setprofile(None)


def script_end(main_stack: list[FrameType]) -> str | None:
    """None while the script runs; then "clean", "error" or "unknown"."""
    script = _script
    if script is None or script in main_stack:
        return None
    if getattr(sys, "last_value", None) is not None and _raised_through(script):
        return "error"
    if _exit_code is not ...:
        return "clean" if _exit_code in (None, 0) else "error"
    code = script.f_code.co_code
    # `raise SystemExit(n)` leaves no trace of n; it shows only as a script that did not reach its return.
    return "clean" if code[script.f_lasti] in _return_opcodes() else "unknown"


def _raised_through(script: FrameType) -> bool:
    traceback = getattr(sys, "last_traceback", None)
    return traceback is not None and traceback.tb_frame is script


def _return_opcodes() -> set[int]:
    # The numbers differ between releases, so read them off functions that end as a script does.
    endings = (compile("pass", "", "exec").co_code, compile("x", "", "eval").co_code)
    return {code[-2] for code in endings}


def failure(end: str | None, main_ident: int) -> dict[str, object] | None:
    if end is not None:
        return frames.describe_failure(sys.last_value, True) if _script and _raised_through(_script) else None  # type: ignore[arg-type]
    handling = sys._current_exceptions().get(main_ident) if hasattr(sys, "_current_exceptions") else None
    error = handling[1] if isinstance(handling, tuple) else handling
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return None
    return frames.describe_failure(error, False)


def _say_goodbye(how: str, failed: dict[str, object] | None = None) -> None:
    channel.notify("goodbye", how=how, failure=failed, rank=ranks.rank(), step=optimizers.steps)


def _at_exit() -> None:
    global _has_spoken
    try:
        if not _has_spoken:
            _has_spoken = True
            end = script_end([]) or "unknown"
            _say_goodbye(end, failure(end, 0))
    except Exception:
        return


def _at_last_exit() -> None:
    _at_exit()
    forget()  # the frame would keep the script's objects alive past their usual end
