"""What the loop says must be true of the incident at hand."""

import os

import pytest

from stallwatch.loop.scripts import Scripts
from stallwatch.model.events import Event
from stallwatch.reporting.documents import incident_json
from stallwatch.reporting.summary import progress
from tests.checkpoints.builders import trainer
from tests.loop.simulated import FakeRuntime, crashes, succeeds


def prints(lines, then=1):
    def script(job):
        for line in lines:
            job.sleep(1)
            job.print(line)
        return then

    return script


BY_EPOCH = [f"Epoch {epoch} step {step}/12 loss 0.5" for epoch in (1, 2, 3) for step in range(1, 13)][:28]


@pytest.mark.parametrize(
    ("lines", "where", "lost"),
    [
        (BY_EPOCH, "step 4/12 in epoch 3", None),
        ([f"epoch {epoch}/9 loss 0.5" for epoch in range(1, 6)], "epoch 5/9", None),
        ([f"Epoch {step // 10} step {step}/90 loss 0.5" for step in range(1, 29)], "step 28/90", 28),
    ],
)
def test_only_a_count_from_the_start_is_called_the_step_and_gives_a_loss(loop, lines, where, lost):
    loop.supervise(FakeRuntime(loop.clock, prints(lines)), "restart.same_step=2")
    assert loop.has_said(f"Crash with exit status 1 at {where} (")
    assert loop.run.incidents[0].steps_lost == lost
    assert loop.has_said("at or before step") == bool(lost)
    assert progress(loop.run.live) == where.removeprefix("step ")


def test_a_restart_is_spoken_of_only_if_there_is_one(loop):
    loop.supervise(FakeRuntime(loop.clock, crashes), "restart.max=1")
    restarted, stopped = (each for each in loop.said if "Crash with" in each)
    assert "a restart begins at step 0" in restarted
    assert "No checkpoint to resume from was found." in stopped and "begins at step 0" not in stopped
    assert "No checkpoint to resume from was found." in loop.run.incidents[-1].advice


def fails_after_training(job):
    job.steps(1, 10)
    job.news.events.append(Event("trained", 100, step=10))
    job.sleep(1)
    return 1


def test_no_step_is_called_lost_after_a_finished_training(loop):
    loop.supervise(FakeRuntime(loop.clock, fails_after_training))
    assert loop.has_said("Its training was done") and not loop.has_said("No checkpoint to resume from")
    assert loop.run.incidents[0].steps_lost is None


def saves_and(folder, end):
    def script(job):
        job.steps(1, 5)
        trainer(folder, 5)
        job.steps(6, 10)
        return end(job)

    return script


@pytest.mark.parametrize(
    ("words", "resume_args", "is_given"),
    [
        ([], "[]", False),
        (["--resume", "auto"], "[]", False),
        (["--resume", "initial.pt"], "[]", False),
        ([], "[--init_from=resume]", False),
        ([], "[--resume, '{checkpoint}']", True),
        (["--resume", "out/checkpoint-5"], "[]", True),
        (["--load=$STALLWATCH_CHECKPOINT"], "[]", True),
    ],
)
def test_a_restart_is_from_a_checkpoint_only_if_the_job_is_given_that(loop, words, resume_args, is_given):
    out = loop.folder / "out"
    runtime = FakeRuntime(loop.clock, saves_and(out, lambda _: 1), lambda job: job.steps(6, 20))
    settings = f"checkpoints.dir={out}", f"checkpoints.resume_args={resume_args}"
    assert loop.supervise(runtime, *settings, command=["train.py", *words]) == 0
    assert loop.has_said(f"restart from {out}/checkpoint-5") == is_given
    assert loop.has_said(f"itself (stallwatch would pick {out}/checkpoint-5)") != is_given


@pytest.mark.parametrize(("is_ours", "advice"), [(True, "wants a folder, and was given the file"), (False, "Mend the")])
def test_a_job_that_wants_a_folder_for_its_checkpoint_is_told_so(loop, is_ours, advice):
    def opens_config(job):
        folder = job.launch.environment["STALLWATCH_CHECKPOINT"] if is_ours else "data.txt"
        job.print('Traceback (most recent call last):\n  File "/job/train.py", line 4, in <module>\n    open(path)')
        job.print(f"NotADirectoryError: [Errno 20] Not a directory: '{folder}/config.json'")
        return 1

    out = loop.folder / "out"
    loop.supervise(FakeRuntime(loop.clock, saves_and(out, lambda _: 1), opens_config), f"checkpoints.dir={out}")
    assert advice in loop.run.incidents[1].advice[0]


def test_a_job_that_has_resume_arguments_is_not_told_to_get_some(loop):
    out = loop.folder / "out"
    runtime = FakeRuntime(loop.clock, saves_and(out, lambda _: 1), succeeds)
    loop.supervise(runtime, f"checkpoints.dir={out}", "checkpoints.resume_args=[--continue_train]")
    assert loop.has_said("in spite of --resume-args") and not loop.has_said("Give --resume-args")


def test_observe_mode_says_what_would_have_been_done(loop):
    loop.supervise(FakeRuntime(loop.clock, crashes), "mode=observe")
    assert loop.has_said("notify. The job is only observed; enforce mode would restart it (restart 1 of")


@pytest.mark.parametrize(("job", "more"), [(succeeds, ""), (lambda _: 0, ", but no training step was seen either")])
def test_a_clean_observed_run_gets_a_verdict(loop, job, more):
    assert loop.supervise(FakeRuntime(loop.clock, job), "mode=observe") == 0
    assert loop.has_said(f"verdict:  no stall or crash was seen{more}\n")


def test_a_stages_banner_is_not_called_the_step(loop):
    loop.supervise(FakeRuntime(loop.clock, prints(["=== Running Step 1 ===", "=== Running Step 2 ==="])))
    assert loop.has_said("Crash with exit status 1 (") and not loop.has_said("step 2")
    incident = incident_json(loop.run.incidents[0])
    assert (incident["step"], incident["steps_lost"], loop.run.live.step) == (None, None, None)


@pytest.mark.parametrize(("steps", "where"), [(0, "status 1 ("), (4, "status 1 at step 4")])
def test_the_step_of_an_earlier_script_is_not_where_the_next_one_failed(loop, steps, where):
    def two_scripts(job):
        job.news.events.append(Event("hello", 100, name="train.py", script="a"))
        job.steps(1, 10)
        job.sleep(1)
        job.news.events.append(Event("goodbye", 100, how="clean"))
        job.sleep(1)
        job.news.events.append(Event("hello", 101, name="next.py", script="b"))
        job.steps(1, steps)
        job.sleep(1)
        return 1

    loop.supervise(FakeRuntime(loop.clock, two_scripts))
    assert loop.has_said(where) and not loop.has_said("at step 10")
    assert incident_json(loop.run.incidents[0])["step"] == (steps or None)


@pytest.mark.parametrize(("first_epoch", "status"), [(0, 124), (3, 0)])
def test_a_restart_from_epoch_0_is_seen_where_the_epoch_has_no_word(loop, first_epoch, status):
    def epochs(job, numbers):
        prints([f"Train: {epoch} [{n:4}/10 ({n}0%)]  Loss: 0.5 (0.5)" for epoch in numbers for n in (0, 3, 6, 9)])(job)

    def fails(job):
        epochs(job, range(3))
        job.sleep(1)
        trainer(out, 30)
        for file in (out / "checkpoint-30").iterdir():
            os.utime(file, (job.clock.unix_time(),) * 2)
        epochs(job, [3])
        return 1

    out = loop.folder / "out"
    runtime = FakeRuntime(loop.clock, fails, lambda job: epochs(job, range(first_epoch, 6)))
    assert loop.supervise(runtime, f"checkpoints.dir={out}") == status
    assert loop.has_said("/10 in epoch 0 (resume-ignored)") == bool(status)


@pytest.mark.parametrize(("steps", "where"), [(0, "status 1 ("), (4, "status 1 at step 4")])
def test_nor_is_that_of_an_earlier_trainer_where_the_next_one_failed(loop, steps, where):
    def two_trainers(job):
        job.steps(1, 10)
        job.news.events += [Event("trained", 100, step=10), Event("trainer", 100)]
        job.steps(1, steps)
        job.sleep(1)
        return 1

    loop.supervise(FakeRuntime(loop.clock, two_trainers))
    assert loop.has_said(where) and not loop.has_said("at step 10")


def test_a_job_that_reads_the_variable_is_not_told_to_read_it(loop):
    def reads_and_crashes(job):
        job.news.events.append(Event("reads-checkpoint", 100))
        return 1

    out = loop.folder / "out"
    loop.supervise(FakeRuntime(loop.clock, saves_and(out, reads_and_crashes), succeeds), f"checkpoints.dir={out}")
    assert loop.has_said("though its code names $STALLWATCH_CHECKPOINT") and not loop.has_said("Or load os.environ")


def test_final_weights_are_not_called_checkpoints(loop):
    def saves_at_its_end(job):
        job.steps(1, 10)
        job.news.events.append(Event("saved", 100, path=str(loop.folder / "out" / "model.pt")))

    assert loop.supervise(FakeRuntime(loop.clock, saves_at_its_end)) == 0
    assert loop.has_said("The job has saved something") and not loop.has_said("saves checkpoints")


def test_a_rank_whose_start_is_heard_of_late_shares_the_steps_of_its_peers():
    scripts = Scripts()
    scripts.add([Event("hello", 1, "n1", script="a", name="train.py")], 8, True, 1.0)
    scripts.add([Event("hello", 2, "n2", script="a", name="train.py")], 0, False, 2.0)
    scripts.add([Event("goodbye", 2, "n2", how="error")], 0, False, 2.0)
    assert not scripts.step_is_of_another(counted_at=1.0)
