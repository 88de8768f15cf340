"""Whether a resume took, from what the real log reader makes of a job's output."""

import pytest

from stallwatch.checkpoints.stages import Stages
from stallwatch.judge.resume import ResumeCheck, position_of_checkpoint
from stallwatch.model.run import Attempt, Incident, Pace
from stallwatch.progress.signals import ProgressSignals


def bar(step, total=200, label=""):
    return f"\r{label}{100 * step // total:3}%|##   | {step}/{total} [00:01<00:09,  1.00it/s, loss=0.5]"


def steps(first, last, total=200):
    return [f"step {step}/{total} loss 0.5\n" for step in range(first, last + 1)]


def epochs(first, last, batches=50):
    return [bar(n, batches, f"Epoch {epoch}: ") for epoch in range(first, last + 1) for n in range(batches + 1)]


def read(signs, line):
    signs.log.feed(line.encode(), 0)
    signs.log.flush()
    return signs.reading


def checked(before, after, expected=100, seconds=1.0, optimizer=None, loaded=False):
    """The line of the second attempt at which it is stopped, if it is, and the caveat.

    `optimizer` is the line of its first step.
    """
    signs = ProgressSignals(())
    first, *_, last = [read(signs, line) for line in before]
    where = {"step": last.step, "total": last.total, "epoch": last.epoch, "position": last.position}
    where["first_epoch"] = first.epoch
    pace = Pace(step_seconds=1.0, sees_optimizer=optimizer is not None)
    check = ResumeCheck(expected, Incident(1, 0.0, 0, "stall", "unknown", "", "restart", **where), 1, pace)
    check.loaded = loaded
    signs = ProgressSignals(())
    for index, line in enumerate(after):
        stepped = optimizer is not None and index >= optimizer
        if check.observe(read(signs, line), int(stepped), "".join(after[: index + 1]), index * seconds):
            return index, check.caveat
    return None, check.caveat


def stopped_at(*arguments, **options):
    return checked(*arguments, **options)[0]


@pytest.mark.parametrize(
    ("before", "after", "optimizer"),
    [
        (steps(1, 120), steps(1, 120), None),
        (steps(1, 120), ["No checkpoint found, not resuming\n", *steps(1, 120)], None),
        ([bar(n) for n in range(120)], [bar(n) for n in range(120)], 1),
        (epochs(0, 2), epochs(0, 2), 1),
        (["Epoch 1/1\n", *steps(1, 120)], ["Epoch 1/1\n", *steps(1, 120)], 1),
    ],
    ids=["lines", "says that it does not resume", "bar", "bar for each epoch", "after a heading"],
)
def test_a_job_that_begins_again_is_stopped_within_its_first_steps(before, after, optimizer):
    assert stopped_at(before, after, optimizer=optimizer) in range(5)


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        (steps(1, 120), steps(101, 200), {}),
        ([bar(n) for n in range(120)], [bar(0), bar(0), *map(bar, range(101, 200))], {"optimizer": 1}),
        (epochs(0, 2), epochs(2, 3), {"optimizer": 1}),
        (epochs(0, 0)[:40], epochs(0, 1), {"optimizer": 1, "expected": 30}),
        (steps(1, 120), steps(1, 100, total=100), {}),
        (steps(1, 120), steps(1, 100), {"seconds": 0.01}),
        (steps(1, 120), steps(1, 200), {"optimizer": 100}),
        (steps(1, 120), ["Resumed from out/step-100\n", *steps(1, 100)], {}),
        (steps(1, 120), steps(1, 120), {"expected": None}),
    ],
    ids=[
        "lines",
        "Trainer's 0/N before it jumps",
        "bar for each epoch",
        "its first epoch is counted again",
        "counts the steps that are left",
        "skips batches fast",
        "skips batches with no optimizer",
        "says that it resumed",
        "the checkpoint's place is not known",
    ],
)
def test_a_job_that_may_have_resumed_is_left_alone(before, after, options):
    assert stopped_at(before, after, **options) is None


@pytest.mark.parametrize(
    ("after", "caveat"),
    [
        (["Resumed from out/step-100\n", *steps(1, 100)], "counts from the start"),
        (steps(101, 200, total=300), "rose from 200 to 300"),
        (steps(101, 200), ""),
        (steps(101, 200, total=201), ""),
        (steps(1, 100, total=100), ""),
    ],
)
def test_a_resumed_job_that_will_train_longer_than_planned_runs_on_with_a_caveat(after, caveat):
    stopped, said = checked(steps(1, 120), after)
    assert stopped is None and (caveat in said if caveat else not said)


FORMATS = [
    "Epoch {from_one}, Step: {step}, Batch Loss: 0.5",
    "Epoch {from_one} | step {step}/500 | loss 0.5",
    "Epoch: [{epoch}][{batch}/50] Loss 0.5",
    "epoch {epoch} batch {batch} loss 0.5",
    "epoch {step}/500 loss 0.5",
    '{{"epoch": {epoch}, "step": {step}, "loss": 0.5}}',
]


def lines_like(text):
    return [text.format(epoch=n // 50, from_one=n // 50 + 1, batch=n % 50 + 1, step=n + 1) + "\n" for n in range(200)]


@pytest.mark.parametrize("text", FORMATS)
@pytest.mark.parametrize("saved", [30, 50, 100, 120])
def test_every_kind_of_counter_shows_whether_the_job_resumed(text, saved):
    lines = lines_like(text)
    assert stopped_at(lines[: saved + 15], lines, saved) in range(5)
    assert stopped_at(lines[: saved + 15], lines[saved:], saved) is None


def test_a_job_that_has_loaded_its_checkpoint_may_count_its_first_epoch_again():
    lines = lines_like(FORMATS[2])
    assert stopped_at(lines[:45], lines, 30, loaded=True) is None


def test_a_trainers_own_word_needs_no_log_and_is_given_once():
    check, silence = ResumeCheck(None, None, 0, Pace()), ProgressSignals(()).reading
    assert check.observe(silence, 0, "", 0.0) is None
    check.trainer_starts_afresh("lightning", "out/last.ckpt")
    assert "out/last.ckpt" in check.observe(silence, 1, "", 1.0)
    assert check.observe(silence, 2, "", 2.0) is None


@pytest.mark.parametrize(
    ("step", "resets", "position"), [(25, False, 25), (64_000, False, 20), (25, True, 20), (2, False, 20)]
)
def test_a_checkpoint_named_in_other_units_is_placed_by_its_time(step, resets, position):
    attempt = Attempt(0, 0.0, timeline=[(1.0, 10), (2.0, 20), (3.0, 30)])
    assert position_of_checkpoint(step, 2.5, [attempt], resets) == position


@pytest.mark.parametrize(
    ("attempts", "later"),
    [
        (["a a . a ."], []),
        (["best all ."], []),
        (["version_0 .", "version_1 ."], []),
        (["a . b . c"], [["c"], ["b"]]),
        (["v0 . v1 .", "v2 . v3 ."], [["v1", "v3"]]),
        (["a . b .", "b ."], [["b"]]),
    ],
    ids=["one folder", "two callbacks", "a new version", "three stages", "versions of two stages", "one is skipped"],
)
def test_a_new_folder_after_a_step_begins_a_stage(attempts, later):
    stages = Stages()
    for attempt in attempts:
        stages.begin_attempt()
        for word in attempt.split():
            stages.note_step() if word == "." else stages.note_directory(word)
    assert stages.later() == later


@pytest.mark.parametrize(
    ("lines", "ending"),
    [
        (steps(1, 120), "at step 1, though its checkpoint was saved after at least 100 steps"),
        (epochs(0, 2), "at step 1/50 in epoch 0, though its checkpoint was saved later in its training"),
    ],
)
def test_the_evidence_claims_no_more_of_the_checkpoint_than_the_log_shows(lines, ending):
    signs = ProgressSignals(())
    last = [read(signs, line) for line in lines][-1]
    where = {"step": last.step, "total": last.total, "epoch": last.epoch, "position": last.position}
    before = Incident(1, 0.0, 0, "stall", "unknown", "", "restart", **where)
    check, signs = ResumeCheck(100, before, 1, Pace(sees_optimizer=True)), ProgressSignals(())
    assert next(filter(None, (check.observe(read(signs, line), 1, "", 0.0) for line in lines))).endswith(ending)
