"""Tells from two stacks of one thread, and the source, that the job has left the loops of the first for good."""

import ast
import os
from collections.abc import Sequence

from stallwatch.model.frames import is_user
from stallwatch.model.snapshot import Frame

_MAX_SOURCE_BYTES = 1 << 20
_WHOLE_FRAMES = 8  # further in, a deep stack may have frames left out
_LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def has_gone_past(then: Sequence[Frame], now: Sequence[Frame], cwd: str) -> bool:
    """Whether `now` lies after `then`, in no loop that could lead back. False in doubt. This reads files."""
    for depth, (old, new) in enumerate(zip(reversed(then), reversed(now), strict=False)):
        if (old.file, old.function) != (new.file, new.function):
            # One line of the script has gone on to its next call, as in `test(fit())`.
            return 0 < depth <= _WHOLE_FRAMES and is_user(then[-depth])
        if new.line < old.line:
            return False
        # runpy is frozen, and has no loop around the script.
        if not old.file.startswith("<frozen") and _may_share_a_loop(os.path.join(cwd, old.file), old.line, new.line):
            return False
        if new.line > old.line:
            return True
    return False


def _may_share_a_loop(path: str, first: int, last: int) -> bool:
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read(_MAX_SOURCE_BYTES))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return True
    loops = (node for node in ast.walk(tree) if isinstance(node, _LOOPS))
    return any(loop.lineno <= first and last <= (loop.end_lineno or last) for loop in loops)
