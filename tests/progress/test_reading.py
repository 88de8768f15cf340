"""Phase, position, totals, pace and losses."""

import pytest

from tests.progress.logs import bar, read, reader_after


@pytest.mark.parametrize(
    ("log", "phase"),
    [
        (bar(0, 100), "training"),
        (bar(1, 2, "Sanity Checking"), "startup"),
        (bar(1, 4, "Loading checkpoint shards"), "startup"),
        ("***** Running Evaluation *****\n  Batch size = 8\n" + bar(3, 40), "startup"),
        ("Running Evaluation\n" + bar(40, 40) + "\n" + bar(0, 100), "training"),
        (bar(4, 100) + bar(5, 100) + bar(1, 40, nested=True), "evaluation"),
        (bar(5, 100) + bar(1, 4, "Writing model shards", nested=True), "saving"),
        (bar(5, 100) + bar(1, 4, "Writing model shards", nested=True) + bar(5, 100), "saving"),
        (bar(5, 100) + bar(1, 4, "Writing model shards", nested=True) + bar(6, 100), "training"),
        ("{'loss': 1.8, 'learning_rate': 1e-05, 'epoch': 0.01}\n", "training"),
    ],
)
def test_the_phase_is_that_of_the_counter_that_moved_last(log, phase):
    assert read(log).phase == phase


def test_a_per_epoch_bar_has_the_same_position_in_an_attempt_that_resumed():
    unbroken = "".join(bar(value, 10, f"Epoch {epoch}") for epoch in range(3) for value in range(11))
    resumed = read(bar(4, 10, "Epoch 3"))
    assert (resumed.position, resumed.resets, resumed.epoch) == (34, True, 3)
    assert read(unbroken + bar(0, 10, "Epoch 3") + bar(4, 10, "Epoch 3")).position == 34


def test_an_epoch_on_a_line_of_its_own_counts_too():
    def epoch(number, steps):
        return f"\nEpoch {number}/9\n" + "".join(bar(value, 10) for value in range(steps + 1))

    assert read(epoch(1, 10) + epoch(2, 10) + epoch(3, 4)).position == read(epoch(3, 4)).position


def test_resets_are_counted_where_no_epoch_is_shown():
    reading = read("".join(bar(value, 10) for value in [*range(11), *range(11), 0, 1, 2]))
    assert (reading.step, reading.position, reading.resets) == (2, 22, True)


def test_a_global_step_beside_an_epoch_is_not_multiplied():
    log = "".join(f"epoch {(step - 1) // 14} step {step}/30 loss 0.5\n" for step in range(1, 16))
    assert (read(log).position, read(log).resets) == (15, False)
    assert read("epoch 1 step 15/30 loss 0.5\n").position == 15


def test_a_global_step_may_be_printed_on_both_sides_of_an_epochs_end():
    reading = read("".join(f"epoch {e} step {step}/90 loss 0.5\n" for e, step in [(0, 9), (0, 10), (1, 10), (1, 11)]))
    assert (reading.position, reading.resets) == (11, False)


def test_a_global_bar_with_epoch_headings_is_not_multiplied():
    log = bar(0, 30) + "".join(f"\nepoch {n}\n" + bar(n * 10 + 1, 30) + bar(n * 10 + 10, 30) for n in range(3))
    assert (read(log).position, read(log).resets) == (30, False)


def test_a_step_beside_an_epoch_may_reset():
    assert read("epoch 0 step 3/10 loss 0.5\n").resets
    log = "".join(f"epoch {epoch} step {step}/10 loss 0.5\n" for epoch in range(2) for step in range(1, 11))
    assert read(log).position == 20


def test_a_bar_that_jumps_on_resume_is_no_reset():
    reading = read(bar(0, 20) + bar(6, 20) + bar(7, 20))
    assert (reading.position, reading.resets) == (7, False)


def test_late_lines_from_a_buffered_stdout_do_not_pull_the_step_back():
    reader = reader_after("".join(bar(value, 100) for value in range(51)))
    reader.feed(b"".join(b"step %d loss 1.5\n" % step for step in range(1, 41)), 1)
    assert (reader.reading.step, reader.reading.total) == (50, 100)


def test_unlabelled_batches_under_unlabelled_epochs_are_the_step():
    log = bar(0, 10) + "".join(bar(value, 600, nested=True) for value in (0, 5, 600)) + bar(1, 10)
    reading = read(log + bar(0, 600, nested=True) + bar(7, 600, nested=True))
    assert (reading.step, reading.total, reading.position) == (7, 600, 607)


def test_totals_show_ranks_that_disagree():
    assert read(bar(0, 6) + bar(0, 12)).totals == (6, 12)
    assert read(bar(0, 6, "Epoch 0") + bar(0, 12, "Epoch 0")).totals == (6, 12)
    assert read(bar(0, 6) + bar(1, 6) + bar(0, 12, "Validation")).totals == (6,)


@pytest.mark.parametrize(
    ("log", "seconds"),
    [
        (bar(0, 9) + bar(3, 9), 2.0),
        ("\r 30%|█  | 3/9 [00:01<00:02,  4.00it/s]", 0.25),
        ("\r 57/469 ━━━━━━━━━━━━ 16s 40ms/step - loss: 0.5", 0.04),
        (bar(0, 9), None),
        ("step 3\n", None),
    ],
)
def test_the_pace_comes_from_the_bar(log, seconds):
    assert read(log).step_seconds == seconds


def test_a_pattern_of_the_user_outranks_all_else():
    patterns = [r"tick (?P<step>\S+)(?: of (?P<total>\d+))?"]
    reading = read("step 90\n\x1b[1mtick\x1b[0m 1,200 of 5000\ntick tock\nstep 91\n" + bar(3, 9), patterns)
    assert (reading.step, reading.total) == (1200, 5000)


OVERFLOW = "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 1024, reducing to 512\n"
MEGATRON = " iteration {}/ 90 | {} loss scale: 1.0 | number of nan iterations:   {} |\n"


@pytest.mark.parametrize(
    ("log", "streak"),
    [
        ("step 1 loss 2.0\nstep 2 loss nan\nstep 3 loss inf\nstep 4 loss: NaN\n", 3),
        ("step 1 loss nan\nstep 2 loss nan\nstep 3 loss 2.0\n", 0),
        ("step 1 loss nan\n" * 5, 1),
        (bar(4, 9, postfix=", loss=nan") * 5 + bar(5, 9, postfix=", loss=nan") * 5, 2),
        ("{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.1}\n" * 3, 3),
        ("{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.1'}\n" * 3, 3),
        ("{'loss': 1.2, 'grad_norm': nan, 'epoch': 0.1}\n" * 3, 0),
        ("".join(f"step {step} best_loss inf val_loss nan loss 2.0\n" for step in range(5)), 0),
        ("".join(f"step {step} loss info follows\n" for step in range(5)), 0),
        ("".join(MEGATRON.format(step, "lm loss: 3.1E+00 |", 0) for step in range(5)), 0),
        ("".join(MEGATRON.format(step, "", 0) for step in range(5)), 0),
        ("".join(MEGATRON.format(step, "", 1) for step in range(5)), 5),
        ("".join(OVERFLOW + f"step {step} loss 2.0\n" for step in range(1, 7)), 6),
        ("".join(OVERFLOW * 10 + f"step={step}0, skipped={step}0\n" for step in range(1, 4)), 30),
        ("".join(OVERFLOW + f"step={step}00, skipped={step}\n" for step in range(1, 7)), 0),
        (OVERFLOW * 9 + "".join(f"step {step} loss 2.0\n" for step in range(9, 13)), 0),
        ((OVERFLOW + "{'loss': 1.2, 'epoch': 0.1}\n" * 3) * 9, 0),
    ],
)
def test_the_nan_streak(log, streak):
    assert read(log).nan_streak == streak
