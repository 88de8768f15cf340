"""Reads a run of lines that differ only in their figures by its first and last, since that is most of a job's log."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec.structs import replace

from stallwatch.progress.parse import ParsedLine, parse_line

_SHORTEST_RUN = 5
_FIGURE = re.compile(rb"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")
_VARYING = b"0123456789 " + "█▉▊▋▌▍▎▏".encode()
_Column = tuple[bytes, ...]


def parse_lines(lines: list[bytes], patterns: Sequence[re.Pattern[str]]) -> Iterator[ParsedLine]:
    for _, alike in groupby(lines, key=lambda line: line.translate(None, _VARYING)):
        run = list(alike)
        yield (first := parse_line(run[0], patterns))
        if len(run) > 1:
            last = parse_line(run[-1], patterns)
            yield from _between(first, last, run) or (parse_line(line, patterns) for line in run[1:-1])
            yield last


def _between(first: ParsedLine, last: ParsedLine, run: list[bytes]) -> list[ParsedLine]:
    """Read the inner lines of a run, if one column of figures is plainly its counter and at most one its loss."""
    if len(run) < _SHORTEST_RUN or len(first.matches) != 1 or len(last.matches) != 1 or first.overflow:
        return []
    start, end = first.matches[0], last.matches[0]
    if start.value >= end.value or replace(start, value=end.value, step_seconds=end.step_seconds) != end:
        return []
    rows = [_FIGURE.findall(line) for line in run]
    if len(set(map(len, rows))) > 1:
        return []
    columns = set(zip(*rows, strict=True))
    fixed = (start.rank, start.epoch, start.total)  # ranks that take turns may be the same at both ends
    if any(float(each[0]) in fixed and each[0] == each[-1] and len(set(each)) > 1 for each in columns):
        return []
    values, losses = _column(columns, start.value, end.value), _column(columns, first.loss, last.loss)
    # A loss of 0 may stand for one that is not finite.
    if not values or values != sorted(values) or (first.loss is not None and not (losses and all(losses))):
        return []
    return [
        replace(first, matches=[replace(start, value=int(values[n]))], loss=losses[n] if losses else None)
        for n in range(1, len(run) - 1)
    ]


def _column(columns: set[_Column], first: float | None, last: float | None) -> list[float]:
    found = [each for each in columns if float(each[0]) == first and float(each[-1]) == last]
    return list(map(float, found[0])) if len(found) == 1 else []
