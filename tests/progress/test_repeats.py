"""A run of like lines reads as its lines do one by one."""

import random
import re

import pytest

from stallwatch.progress import repeats
from stallwatch.progress.parse import parse_line
from tests.progress.test_corpus import each_sample

SHAPES = [
    "step {step} loss {loss:.4f}",
    "[rank{rank}]: 2026-03-01 10:00:{second:02} iter {step}/5000 | loss: {loss:.3e} | lr {rate:.2e}",
    "Epoch: [{epoch}][{step:4}/5000] Time {rate:.3f} Loss {loss:.2f} ({mean:.2f})",
    "{{'loss': {loss:.1f}, 'grad_norm': nan, 'step': {step}}}",
    "Epoch {epoch}:  12%|█▏  | {step}/5000 [00:{second:02}<10:00,  2.00it/s, loss={loss:.3f}]",
    "processed {step} files of shard {rank}",
]


def facts(parsed):
    return [(each.name, each.value, each.total, each.role, each.epoch, each.rank) for each in parsed.matches], repr(
        parsed.loss
    )


def assert_same(lines):
    together = [facts(each) for each in repeats.parse_lines(lines, [])]
    assert together == [facts(parse_line(line, [])) for line in lines]


@each_sample
def test_a_sample_reads_the_same(sample):
    assert_same([line for line in re.split(rb"[\r\n]", sample["text"].encode()) if line])


@pytest.mark.parametrize("shape", SHAPES)
def test_ranks_epochs_and_losses_may_vary_inside_a_run(shape):
    chance = random.Random(shape)
    for _ in range(200):
        ranks, epochs, step, lines = chance.choice([1, 2]), chance.choice([1, 1, 2]), chance.randrange(99), []
        for second in range(chance.randrange(1, 12)):
            step = chance.choices([step + 1, step, 0], [20, 3, 1])[0]
            loss, mean, rate = (chance.choices([chance.random(), 0.0, 900.0], [20, 1, 1])[0] for _ in range(3))
            places = {
                "step": step,
                "second": second,
                "rank": chance.randrange(ranks),
                "epoch": chance.randrange(epochs),
            }
            lines.append(shape.format(**places, loss=loss, mean=mean, rate=rate).encode())
        assert_same(lines)


def test_only_the_ends_of_a_steady_run_are_parsed(monkeypatch):
    parsed = []
    monkeypatch.setattr(repeats, "parse_line", lambda line, patterns: parsed.append(line) or parse_line(line, patterns))
    lines = [f"step {step} loss {1 / step:.4f}".encode() for step in range(95, 125)]
    assert [each.matches[0].value for each in repeats.parse_lines(lines, [])] == list(range(95, 125))
    assert parsed == [lines[0], lines[-1]]
