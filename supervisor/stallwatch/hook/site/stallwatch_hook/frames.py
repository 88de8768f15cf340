"""Frames and exceptions as plain data."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType, TracebackType

_MAX_DEPTH = 100
_MAX_CAUSES = 3
_MAX_CAUSE_DEPTH = 16  # a whole chain must fit in one datagram
_MESSAGE_END = 1000


def chain(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and its callers, innermost first."""
    found = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    return found


def places(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    """Return where a frame and its callers stand. Unlike the frames, this keeps none of the job's objects alive."""
    return [(each.f_code, each.f_lineno) for each in chain(frame)]


def is_jobs(code: CodeType) -> bool:
    """Whether the code is the job's own, and no library's."""
    file = code.co_filename
    return "-packages/" not in file and not file.startswith(
        (os.path.dirname(__file__), os.path.dirname(os.__file__), "<")
    )


def columns(frame: FrameType) -> tuple[int, int | None] | None:
    """Return where the running expression begins in its line, and ends if it does so there. Python 3.11 and later."""
    for at, (line, last_line, start, end) in enumerate(getattr(frame.f_code, "co_positions", tuple)()):
        if at == frame.f_lasti // 2 and start is not None:
            return start, end if line == last_line else None
    return None


def describe(places: list[tuple[CodeType, int]], depth: int = _MAX_DEPTH) -> list[dict[str, object]]:
    if len(places) > depth:  # the user's own frames are at the outer end
        places = places[: depth // 2] + places[-depth // 2 :]
    return [
        {"file": code.co_filename, "line": line or 0, "function": getattr(code, "co_qualname", code.co_name)}
        for code, line in places
    ]


def describe_failure(error: BaseException, uncaught: bool, level: int = 0) -> dict[str, object]:
    """Describe an exception with those that led to it."""
    links = []
    link = error.__traceback__
    while link is not None:
        links.append(link)
        link = link.tb_next
    places = [(each.tb_frame.f_code, each.tb_lineno) for each in reversed(links)]
    bases = [base.__name__ for base in type(error).__mro__[1:-2]]
    cause = error.__cause__ if error.__suppress_context__ else error.__context__
    if "BaseExceptionGroup" in bases:
        cause = error.exceptions[0]  # type: ignore[attr-defined]
    return {
        "type": type(error).__name__,
        "message": _message(error, uncaught),
        "frames": describe(places, _MAX_CAUSE_DEPTH if level else _MAX_DEPTH),
        "uncaught": uncaught,
        "bases": bases,
        "explicit": bool(links) and _opcode(links[-1]) == _raise_opcode(),
        "cause": None if cause is None or level >= _MAX_CAUSES else describe_failure(cause, uncaught, level + 1),
    }


def _message(error: BaseException, uncaught: bool) -> str:
    try:
        # While the job runs, its __str__ or an argument's may take its locks or wait for its GPU.
        plain = (str(argument) for argument in error.args if type(argument) in (str, int))
        text = str(error) if uncaught else " ".join(plain)
    except Exception:
        return ""
    # A message that quotes a worker's traceback has the reason at its end.
    return text if len(text) <= 2 * _MESSAGE_END else f"{text[:_MESSAGE_END]}\n{_last_lines(text)}"


def _last_lines(text: str) -> str:
    """Return whole lines only: half of a secret would not be recognised as one."""
    return text[-_MESSAGE_END:].partition("\n")[2]


def _opcode(link: TracebackType) -> bytes:
    return link.tb_frame.f_code.co_code[link.tb_lasti : link.tb_lasti + 1]


def _raise_opcode() -> bytes:
    try:  # its number differs between releases
        raise LookupError
    except LookupError as error:
        return _opcode(error.__traceback__)  # type: ignore[arg-type]
