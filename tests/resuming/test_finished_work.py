"""A restart trains nothing again that has finished. Real processes, under `stallwatch run`."""

import pytest

from tests.resuming.jobs.saving import load
from tests.resuming.test_protection import RESUME_ARGS, TRAIN, bench, notes, run, stores

__all__ = ["bench"]
pytestmark = pytest.mark.slow

STAGE = """
    stage = sys.argv[1]
    note(stage), save(path := f"{stage}/last.pt", step=10), print("Saved checkpoint to", path)
    if stage == "b":
        %s
    time.sleep(0.5)  # longer than a trial run
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("1 / 0", 1), ("import threading; threading.Event().wait()", 124)], ids=["raises", "hangs"]
)
def test_a_failure_after_the_training_loop_does_not_start_the_loop_again(bench, ending, status):
    source = f"""
        def train(optimizer):
            for epoch in range(3):
                optimizer.step(5)
                epoch < 2 and save("run/best.pt", epoch=epoch)

        note("start"), train(Optimizer())
        {ending}
    """
    assert (run(bench, source, stall__after=1, stall__startup=60), notes(bench)) == (status, ["start"])
    assert "training was done" in bench.read("err")


@pytest.mark.parametrize(
    ("inside", "after", "starts"),
    [
        ('save("run/best.pt")', 'load("run/best.pt")', 1),
        ("pass", 'save("run/model.pt")', 1),
        ('save("run/best.pt"), load("run/best.pt"), epoch == 1 and die()', "pass", 2),
        ('save("run/best.pt")', 'save("run/model.pt"), os.truncate("run/model.pt", 40)', 2),
    ],
    ids=["it tests its best model", "it saves after its loop", "it reloads in its loop", "its last save is torn"],
)
def test_a_job_that_is_killed_is_known_to_have_left_its_loop_by_what_it_did_last(bench, inside, after, starts):
    source = f"""
        note("start")
        optimizer = Optimizer()
        for epoch in range(3):
            optimizer.step(20)
            {inside}
        {after}
        die()
    """
    run(bench, source)
    assert notes(bench).count("start") == starts


def test_a_failure_in_the_training_loop_is_restarted(bench):
    source = """
        end_if_restarted()
        optimizer = Optimizer()
        for epoch in range(3):
            optimizer.step(5), save("run/last.pt", epoch=epoch)
            1 / (1 - epoch)
    """
    assert (run(bench, source), notes(bench)) == (0, ["run/last.pt"])


def test_a_round_whose_optimizer_has_been_succeeded_is_not_trained_again(bench):
    source = """
        for level in range(2):
            generator, critic = Optimizer(), Optimizer()
            for _ in range(20):
                generator.step(), critic.step()
            note(level), save(f"run/{level}_model.pt")
        die()
    """
    assert (run(bench, source), notes(bench)) == (137, ["0", "1"])
    assert "might also run an earlier training in train.py again" in bench.read("err")
    assert "Going on runs the command again, and may repeat the training that is done" in bench.read("err")


def test_finished_runs_whose_results_are_only_printed_are_not_trained_again(bench):
    source = """
        for turn in range(3):
            Optimizer().step(20), note(turn)
        raise ConnectionResetError()
    """
    assert (run(bench, source), notes(bench)) == (1, ["0", "1", "2"])
    assert "might also run an earlier training in train.py again" in bench.read("err")


def test_a_job_has_left_its_loop_though_one_line_calls_its_training_and_its_test(bench):
    source = """
        def fit(optimizer):
            for epoch in range(3):
                optimizer.step(20), save("run/best.pt")

        def test():
            load("run/best.pt"), die()

        note("start"), fit(Optimizer()), test()
    """
    assert (run(bench, source), notes(bench)) == (137, ["start"])


def test_a_failed_upload_repeats_no_steps_though_the_last_was_logged_after_the_final_save(bench):
    source = """
        note("start")
        optimizer = Optimizer()
        for step in range(1, 10):
            optimizer.step(), print(f"step {step}/10 loss 0.5", flush=True), time.sleep(0.05)
            step == 5 and save("run/step_5.pt")
        optimizer.step(), save("run/lora.pt", optimizer=False), time.sleep(1)
        print("step 10/10 loss 0.5", flush=True)
        raise ConnectionResetError()
    """
    assert (run(bench, source, *RESUME_ARGS), notes(bench)) == (1, ["start"])


@pytest.mark.parametrize(("every", "starts"), [(15, 1), (10, 2)], ids=["it is behind", "it is of the last step"])
def test_a_hang_after_the_export_is_restarted_only_if_the_checkpoint_leaves_nothing_to_train(bench, every, starts):
    source = f"""
        note("start"), ATTEMPT and sys.exit()
        optimizer = Optimizer()
        for step in range(1, 21):
            optimizer.step(), print(f"step {{step}}/20 loss 0.5", flush=True), time.sleep(0.1)
            step % {every} or save(f"run/step_{{step}}.pt")
        save("run/unet.pt", optimizer=False)
        import threading; threading.Event().wait()
    """
    run(bench, source, *RESUME_ARGS, stall__after=2)
    assert len(notes(bench)) == starts


def test_a_job_that_has_stripped_its_checkpoint_after_its_training_is_not_resumed_from_it(bench):
    source = """
        note("start")
        optimizer = Optimizer()
        for epoch in range(3):
            optimizer.step(20), save("run/last.pt", epoch=epoch)
        time.sleep(1.1)  # the hook reports a path once a second
        save("run/last.pt", optimizer=False, optimizer_state=None, epoch=-1)
        die()
    """
    assert (run(bench, source, *RESUME_ARGS), notes(bench)) == (137, ["start"])


def test_a_failed_seed_is_not_given_the_step_of_the_next(bench):
    source = """
        optimizer = Optimizer()
        for step in range(1, 21):
            optimizer.step(), print(f"step {step}/20 loss 0.5", flush=True), time.sleep(0.03)
            assert (sys.argv[1], step) != ("1", 12)
    """
    run(bench, source, shell=f"{TRAIN} 1; {TRAIN} 2")
    assert "stallwatch: Crash (" in bench.read("err")


def test_a_stage_is_not_excused_by_the_resume_flag_of_another(bench):
    shell = f"set -e; cp train.py second.py; {TRAIN} a; {TRAIN.replace('train.py', 'second.py')} b --resume true"
    assert (run(bench, STAGE % "die()", shell=shell), notes(bench)) == (137, ["a", "b"])
    assert "might also run train.py again" in bench.read("err") and "start-up" not in bench.read("err")


def test_a_finished_trial_beside_the_one_that_failed_is_not_run_again(bench):
    waits = 'note("b waits")\n        while not os.path.exists("done"): time.sleep(0.02)\n        1 / 0'
    shell = f"(until grep -qs waits notes; do sleep 0.02; done; {TRAIN} a; touch done) & {TRAIN} b"
    assert (run(bench, STAGE % waits, shell=shell), notes(bench)) == (1, ["b", "b waits", "a"])
    assert "might also run the training in a again" in bench.read("err")


def test_a_training_that_was_killed_is_a_failure_though_the_shell_went_on_to_the_next(bench):
    shell = f"exec 2>/dev/null; {TRAIN} b; {TRAIN} a"
    assert (run(bench, STAGE % "die()", shell=shell), notes(bench)) == (1, ["b", "a"])
    assert "): train.py was killed, though the shell" in bench.read("err")


@pytest.mark.parametrize(
    ("fault", "said"),
    [("die()", "train.py was killed, and the shell went on to merge.py"), ("raise MemoryError", "(host-oom)")],
)
def test_a_stage_that_fails_for_want_of_the_training_before_it_is_not_blamed(bench, fault, said):
    shell = f"echo 'open(\"model.pt\")' > merge.py; {TRAIN} | cat; {TRAIN.replace('train.py', 'merge.py')}"
    assert run(bench, f"Optimizer().step(10)\n{fault}", shell=shell, restart__max=0) == 1
    assert said in bench.read("err") and "(user-error)" not in bench.read("err")


def test_a_second_stage_that_fails_at_once_is_not_said_to_have_trained(bench):
    shell = f"{TRAIN} && echo '1 / 0' > finetune.py && {TRAIN.replace('train.py', 'finetune.py')}"
    assert run(bench, "Optimizer().step(10)", shell=shell) == 1
    assert "train.py had finished its training before finetune.py failed" in bench.read("err")


def test_older_saves_come_back_after_a_job_that_cannot_resume_has_emptied_its_folder(bench):
    source = """
        shutil.rmtree("run", ignore_errors=True)
        for step in (5,) if ATTEMPT else (5, 10, 15):
            save(f"run/ckpt_{step}.pt", step=step, attempt=ATTEMPT)
        die()
    """
    assert run(bench, source) == 137
    assert [load(bench.folder / f"run/ckpt_{step}.pt")["attempt"] for step in (5, 10, 15)] == [0, 0, 0]
    assert stores(bench) == []


TRAINER = """
    def trainer(directory, saved, ended=None, reason=""):
        tell = sys.modules["stallwatch_hook"].channel.notify
        tell("trainer", name="lightning", directory=os.path.abspath(directory))
        save(f"{directory}/step_{saved}.pt", step=saved)
        ended and tell("trained", step=ended, reason=reason)

    note("start"), len(open('notes').readlines()) > 1 and sys.exit()
    %s, die()
"""


@pytest.mark.parametrize(
    ("calls", "starts"),
    [
        ("trainer('run', 8, 20)", 1),
        ("trainer('run', 20, 20, 'early')", 1),
        ("trainer('run', 20, 20)", 2),
        ("trainer('run', 20, 20), trainer('run', 5)", 1),
        ("trainer('run/a', 20, 20), trainer('run/b', 5)", 2),
    ],
    ids=["its save is behind", "it stopped early", "its save is the last step", "one directory", "two directories"],
)
def test_a_trainer_that_has_returned_is_restarted_only_if_it_has_nothing_left_to_train(bench, calls, starts):
    run(bench, TRAINER % calls)
    assert notes(bench).count("start") == starts


def test_a_restart_is_not_said_to_be_from_a_checkpoint_while_its_flag_names_the_initial_weights(bench):
    source = 'end_if_restarted(), save("run/snapshot_5.pt", optimizer=False), die()'
    assert run(bench, source, shell=f"touch ffhq.pkl; {TRAIN} --output_dir run --resume ffhq.pkl") == 0
    assert "has to find a checkpoint itself" in bench.read("err") and "snapshot_5.pt)" in bench.read("err")


@pytest.mark.parametrize(("call", "status"), [("", 1), ("status = ", 0)], ids=["dropped", "looked at"])
@pytest.mark.parametrize("failing", "ab")
def test_a_training_that_fails_under_a_python_driver_is_no_success(bench, call, status, failing):
    source = f"""
        if not sys.argv[1:]:
            for scene in "ab":
                {call}subprocess.run([sys.executable, "train.py", scene])
            sys.exit()
        note(scene := sys.argv[1]), Optimizer().step(20)
        save(path := f"{{scene}}/last.pt", step=10), print("Saved checkpoint to", path)
        assert scene != "{failing}"
    """
    assert run(bench, source, shell=TRAIN) == status and notes(bench) == ["a", "b"]


def test_a_trainer_that_has_returned_is_offered_its_checkpoint_though_the_next_saves_alike(bench):
    source = """
        if ATTEMPT:
            note(os.path.relpath(os.environ.get("STALLWATCH_FINISHED", "none"))), sys.exit()
        notify = sys.modules["stallwatch_hook"].channel.notify
        for member in "ab":
            notify("trainer", name="lightning", directory=os.path.abspath(member))
            save(f"{member}/ckpt_24.pt", step=24)
            member == "a" and notify("trained", step=40)
        die()
    """
    run(bench, source, shell=TRAIN)
    assert notes(bench) == ["a/ckpt_24.pt"]


@pytest.mark.parametrize(("says", "attempts"), [("Early stopping.", 1), ("EarlyStopping counter: 1 out of 7", 2)])
def test_a_job_that_fails_after_it_has_stopped_early_does_not_train_on(bench, says, attempts):
    source = f"""
        end_if_restarted()
        optimizer = Optimizer()
        for epoch in range(1, 5):
            optimizer.step(4), print(f"epoch {{epoch}} loss 0.5", flush=True), time.sleep(0.1)
            save(f"run/checkpoint-epoch{{epoch}}.pth", epoch=epoch)
        print("{says}", flush=True)
        raise ConnectionResetError(104, "Connection reset by peer")
    """
    run(bench, source, "--resume-args", "--resume {checkpoint}")
    assert bench.report()["attempts"] == attempts
