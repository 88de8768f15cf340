"""The step, the epoch and the counter are named as the job has them, or not at all."""

import pytest

from tests.progress.logs import bar, read


def whole(total, last=None):
    return "".join(bar(value, total) for value in range((total if last is None else last) + 1)) + "\n"


def scored(epoch, steps):
    lines = (f"Loss: 0.{90 - n} | Acc: 50.000% ({32 * n}/{64 * n}) {n}/10\n" for n in range(1, steps + 1))
    return f"Epoch: {epoch}\n" + "".join(lines)


def unnamed_epoch(epoch, steps=(0, 5)):
    return "".join(f"Train: {epoch} [{step:4}/10 ({step * 10:3}%)]  Loss: 0.7 (0.8)  LR: 1.0e-03\n" for step in steps)


def by_line(epochs):
    return "".join(f"Epoch: [{epoch}][{step}/8] Loss: 0.5\n" for epoch in epochs for step in (0, 3, 7))


HEADED = "".join(f"Epoch {epoch}/3\n{whole(10)}" for epoch in (1, 2))
SUMMED_UP = "".join(f"{whole(10)}epoch {epoch}: train loss 0.{9 - epoch}\n" for epoch in (1, 2))
TRAINER_ENDS = whole(40) + "{'train_runtime': '3.1', 'train_loss': '1.03', 'epoch': '5'}\n"


@pytest.mark.parametrize(
    ("log", "name"),
    [
        (HEADED + "Epoch 3/3\n" + whole(10, 4), "step 4/10 in epoch 3"),
        (HEADED + whole(10, 4), "step 4/10 of its latest pass"),
        (HEADED + bar(0, 30, "Training") + bar(4, 30, "Training"), "step 4/30 of its latest pass"),
        (SUMMED_UP + whole(10, 4), "step 4/10 of its latest pass"),
        (TRAINER_ENDS + whole(40, 27), "step 27/40 of its latest pass"),
        ("Epoch 0\n" + whole(30, 10) + "Epoch 1\n" + bar(15, 30), "step 15/30 of its latest pass"),
        (scored(0, 2), "step 2/10 in epoch 0"),
        (scored(0, 10) + scored(1, 10) + scored(2, 4), "step 4/10 in epoch 2"),
        (unnamed_epoch(3) + unnamed_epoch(4), "step 5/10 in epoch 4"),
        (by_line([1, 2, 3]), "step 7/8 in epoch 3"),
        (by_line([1, 2, 3]) + "Epoch: [1][0/8] Loss: 0.9\n", ""),
    ],
    ids=range(11),
)
def test_an_epoch_is_named_only_if_it_is_that_of_the_step(log, name):
    assert read(log).step_name == name


def test_an_epoch_with_no_word_tells_a_resume_from_a_new_start():
    assert (read(unnamed_epoch(4)).position, read(unnamed_epoch(0)).position) == (45, 5)


def test_the_fraction_behind_an_accuracy_is_no_step():
    assert read("Loss: 0.9 | Acc: 50.0% (64/128)\nLoss: 0.8 | Acc: 55.0% (70/128)\n").step is None


@pytest.mark.parametrize(
    ("line", "last", "is_doubtful"),
    [("=== Running Step {} ===", 2, True), ("=== Step {} ===", 30, False), ("=== step {} loss 0.5 ===", 2, False),
     ("=== Step {}/500 ===", 2, False), ("step {}", 2, False)],
)  # fmt: skip
def test_a_small_number_in_a_banner_may_be_a_stage(line, last, is_doubtful):
    reading = read("".join(line.format(step) + "\n" for step in range(1, last + 1)))
    assert (reading.step, reading.step_is_doubtful) == (last, is_doubtful)


@pytest.mark.parametrize(
    ("line", "signal"),
    [
        ("tick {}     kimg 20.0     time 5s\n", "the count after 'tick'"),
        ("Ep. 1 : Up. {} : Cost 4.5\n", "the count after 'Up'"),
        (bar(9, 90, postfix=", loss=0.5, num_updates={}"), "the count after 'num_updates'"),
        ("iteration {} -> loss 0.5\n", "the 'iteration' counter"),
    ],
)
def test_a_counter_is_called_by_the_jobs_own_word(line, signal):
    assert read(line.format(5) + line.format(6)).signal == signal


def test_the_number_of_a_run_is_no_step():
    lines = (f"Run: {run:02}, Epoch: {n:02}, Loss: 0.9, Train: 59.00%\n" for run in (1, 2, 3) for n in range(1, 13))
    reading = read("".join(list(lines)[:-2]))
    assert (reading.step_name, reading.signal) == ("epoch 10", "the 'epoch' counter")


def test_an_epoch_and_its_share_before_the_batches_is_no_step():
    lines = (f"Train:    5/7 ( 50%) [{batch:4}/10 ( 10%)]  Loss: 0.4 (0.5)\n" for batch in (2, 5))
    assert read("".join(lines)).step_name == "step 5/10 in epoch 5"
