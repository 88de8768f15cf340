"""Output as it really arrives: cut anywhere, on two channels, damaged, or too much of it."""

import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.progress.reader import ProgressReader
from tests.progress.logs import bar, read, reader_after

MIB = 1024 * 1024


def test_a_bar_counts_with_no_line_end_and_no_flush():
    reader = ProgressReader()
    reader.feed(bar(3, 9).encode())
    assert reader.reading.step == 3


def test_a_flush_in_the_middle_of_a_number_does_no_lasting_harm():
    reader = reader_after("step 12")
    assert reader.reading.step == 12
    reader.feed(b"34\n")
    assert reader.reading == read("step 1234\n")


@pytest.mark.parametrize("cut", range(1, 25))
def test_a_repeated_line_that_is_cut_is_no_progress(cut):
    line = b"step 1234/5000 loss 2.41\n"
    reader = reader_after("step 1232/5000 loss 2.4\nstep 1233/5000 loss 2.4\n" + line.decode())
    before = reader.reading
    for part in [line[:cut], line[cut:]] * 3:
        reader.feed(part)
        reader.flush()
        assert reader.reading == before


def test_advances_go_on_after_a_line_ends_otherwise_than_it_began():
    reader = reader_after("step 1\nstep 2")
    shown = reader.reading.advances
    reader.feed(b" failed, retrying\n")
    assert (reader.reading.step, reader.reading.advances) == (1, shown)
    reader.feed(b"step 2\n")
    assert reader.reading.advances == shown + 1


def test_channels_do_not_mix():
    reader = ProgressReader()
    reader.feed(b"step 1", 0)
    reader.feed(b"99 warnings\n", 1)
    reader.feed(b"2\n", 0)
    assert reader.reading.step == 12


def test_the_halves_around_dropped_bytes_are_not_read():
    reader = ProgressReader()
    reader.feed(b"step 7\nstep 8")
    reader.skip(0)
    reader.feed(b"99 step 3")
    reader.flush()
    reader.feed(b"000\n")
    assert reader.reading.step == 7
    reader.feed(b"step 90\n")
    assert reader.reading.step == 90


def test_two_ranks_on_one_line():
    assert read("step 6 loss 1.5step 6 loss 1.4\n\nstep 7 loss 1.3step 8 loss 1.2\n\n").step == 8
    assert read("step 7step 7\n\n").step == 7
    assert read(bar(3, 9) + bar(4, 9)[1:]).step == 4


@pytest.mark.parametrize("seed", range(10))
def test_interleaved_ranks_give_a_position_that_never_falls(seed):
    chance = random.Random(seed)
    reader, done, positions = ProgressReader(), [0] * 4, []
    while min(done) < 60:
        rank = chance.choice([rank for rank in range(4) if done[rank] <= min(done) + 1 and done[rank] < 60])
        epoch, step = divmod(done[rank], 20)
        done[rank] += 1
        reader.feed(f"Epoch [{epoch}/3] Step [{step + 1}/20] loss {chance.random():.3f}\n".encode())
        positions.append(reader.reading.position)
    assert positions == sorted(positions)
    assert positions[-1] == 60


def test_invalid_utf8():
    reader = ProgressReader()
    reader.feed(b"\xff\xfe\x00junk\n\r 30%|\xe2\x96\xff\xe2| 3/9 [00:01<00:02,  4.00it/s]")
    assert reader.reading.step == 3


def test_steps_with_no_line_ends_at_all():
    assert read("".join(f"step {step} " for step in range(1500))).step == 1499


def test_a_flood_keeps_the_newest_step():
    flood = "".join(f"step {step} loss 2.5\n" for step in range(200_000))
    reading = read(flood)
    assert (reading.step, reading.position, reading.resets) == (199_999, 199_999, False)


def test_one_step_line_is_found_in_a_flood_of_chatter():
    chatter = "".join(f"gpu1:41:52 [0] NCCL INFO AllReduce: opCount {n:x} count {n}\n" for n in range(30_000))
    assert read(chatter + "step 7 loss 2.5\n" + chatter).step == 7


@pytest.mark.parametrize("filler", [b"x", b"1/", b"step "])
def test_an_endless_line_takes_bounded_memory(filler):
    reader, block = ProgressReader(), filler * (MIB // len(filler))
    reader.feed(block)
    tracemalloc.start()
    for _ in range(3):
        reader.feed(block[:-1])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    reader.feed(b"\nstep 5/9 loss 1.0\n")
    assert kept < MIB / 2
    assert reader.reading.step == 5


def test_ever_new_counters_do_not_displace_the_step():
    reader = reader_after("step 5 loss 1.0\n" + "".join(f"Copying 1/{total}\n" for total in range(2, 500)))
    assert reader.reading.step == 5
    assert len(reader.other_counters()) < 50


FRAGMENTS = st.sampled_from(
    [
        *("step ", "Epoch ", "iter=", "loss ", "nan", "eval ", "rank", "global_step=", "epoch loss\n", " of ", "it/s"),
        *("0", "1", "7", "1,000", "9" * 30, "1.5", "e9", "k", " MB", "²", "٣", "?", "/", "%", "|", "━━━━━"),
        *(" ", "\n", "\r", "[", "]", ":", " [00:00<", "\x1b[A", "\x1b[", bar(0, 4), bar(4, 4), bar(2, 9, "Epoch 1")),
    ]
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(FRAGMENTS, max_size=40))
def test_any_text_is_read_and_advances_never_fall(fragments):
    reader, advances = ProgressReader(), 0
    for fragment in fragments:
        reader.feed(fragment.encode())
        reader.flush()
        assert reader.reading.advances >= advances
        advances = reader.reading.advances
    reader.feed(b"\n")
    assert reader.reading.position == read("".join(fragments) + "\n").position
