"""`stallwatch explain`: say how far a job came and why it failed, from its log alone."""

import codecs
import gzip
import itertools
import json
import re
import zlib
from collections import deque
from collections.abc import Iterator, Sequence

import click
import msgspec

from stallwatch.cli.options import json_option, policy_options
from stallwatch.diagnosis.logs import explain_log
from stallwatch.model.diagnosis import Diagnosis
from stallwatch.model.progress import ProgressState
from stallwatch.policy.load import load_policy
from stallwatch.progress.lines import FLOOD_BYTES
from stallwatch.progress.reader import CounterSummary, ProgressReader
from stallwatch.reporting.text import one_line, step_of
from stallwatch.system.errors import StallwatchError

# Of a longer log, the middle is only sampled for progress, and is not searched for a failure.
_BLOCK = 1024 * 1024
_HEAD_BLOCKS = 2
_TAIL_BLOCKS = 8
_MAX_COUNTERS_SHOWN = 12


@click.command()
@click.argument("log")
@policy_options
@json_option
def command(log: str, policy_file: str | None, overrides: Sequence[str], as_json: bool) -> None:
    """Show what stallwatch reads in LOG: how far the job came, and why it failed. LOG may be - for standard input.

    \b
    Example:
      stallwatch explain slurm-4120.out
    """
    reader = ProgressReader(load_policy(policy_file, overrides).progress.patterns)
    text, sampled = _feed(_read_blocks(log), reader)
    reading, others, diagnosis = reader.reading, reader.other_counters(), explain_log(text)
    if as_json:
        progress = {key: getattr(reading, key) for key in ("step", "total", "epoch", "phase", "signal")}
        failure = {key: getattr(diagnosis, key, None) for key in ("cause", "summary")}
        advice = diagnosis.advice if diagnosis else []
        document = {**progress, "counters": others, **failure, "advice": advice, "sampled": sampled}
        click.echo(json.dumps(msgspec.to_builtins(document), indent=2))
        return
    for label, value in (*_progress(reading, others), *_failure(diagnosis, sampled)):
        click.echo(f"{label:<10}{one_line(value)}")


def _read_blocks(path: str) -> Iterator[bytes]:
    """Yield a saved log, which may be gzipped, as blocks of UTF-8. `-` is standard input."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            blocks = iter(lambda: file.read(_BLOCK), b"")
            # A log that was truncated while the job wrote to it begins with a hole.
            first = next(filter(None, (re.sub(rb"\A\0{4,}", b"", block) for block in blocks)), b"")
            for text in codecs.iterdecode(itertools.chain([first], blocks), json.detect_encoding(first), "replace"):
                yield text.encode()
    except (OSError, EOFError, zlib.error) as error:
        raise StallwatchError(f"cannot read the log {path}: {getattr(error, 'strerror', None) or error}") from None


def _feed(blocks: Iterator[bytes], reader: ProgressReader) -> tuple[str, bool]:
    """Feed a log to the reader. Return its head and tail, and whether anything lay between them."""
    head = b"".join(itertools.islice(blocks, _HEAD_BLOCKS))
    _feed_in_full(reader, head)
    tail, sampled = deque[bytes](), False
    for block in blocks:
        tail.append(block)
        if len(tail) > _TAIL_BLOCKS:
            reader.feed(tail.popleft())
            sampled = True
    for block in (*tail, b"\n"):
        _feed_in_full(reader, block)
    return b"".join([head, b"\n" * sampled, *tail]).decode(), sampled


def _feed_in_full(reader: ProgressReader, block: bytes) -> None:
    for start in range(0, len(block), FLOOD_BYTES):
        reader.feed(block[start : start + FLOOD_BYTES])


def _progress(reading: ProgressState, others: list[CounterSummary]) -> Iterator[tuple[str, str]]:
    if reading.step is None:
        yield "Step", "none found"
        yield "", "If the log shows one, describe it: --set 'progress.patterns=[\"tick (?P<step>[0-9]+)\"]'"
    else:
        epoch = "" if reading.stated_epoch is None else f" in epoch {reading.epoch}"
        yield "Step", f"{step_of(reading.step, reading.total)}{epoch}, from {reading.signal}"
    yield "Phase", reading.phase
    if reading.nan_streak:
        yield "Loss", f"not finite, or skipped for an overflow, {reading.nan_streak} in a row at the end"
    for index, counter in enumerate(others[-_MAX_COUNTERS_SHOWN:]):
        label = "" if index else "Also seen"
        yield label, f"{counter.name} at {step_of(counter.value, counter.total)}: {counter.role}"


def _failure(diagnosis: Diagnosis | None, sampled: bool) -> Iterator[tuple[str, str]]:
    yield "Failure", f"{diagnosis.cause}: {diagnosis.summary}" if diagnosis else "none shown"
    for index, advice in enumerate(diagnosis.advice if diagnosis else []):
        yield "" if index else "Advice", advice
    if sampled:
        yield "Note", f"only the first {_HEAD_BLOCKS} and the last {_TAIL_BLOCKS} MiB of this log were read in full"
