"""What is said of saves and restarts is true of this run. Real processes, under `stallwatch run`."""

import sys

import pytest

from tests.resuming.test_protection import RESUME_ARGS, TRAIN, bench, run, stores  # noqa: F401

pytestmark = pytest.mark.slow
# ruff: noqa: F811


def test_a_job_that_hung_in_an_overwrite_is_not_said_to_have_died(bench):
    source = """
        print("step 1 loss 0.5", flush=True)
        save("run/last.pt", step=1)
        if not ATTEMPT:
            with open("run/last.pt", "wb") as file:
                file.write(b"PK"), file.flush()
                time.sleep(1000)
    """
    assert run(bench, source, *RESUME_ARGS, stall__after=1, stall__outside=1) == 0
    assert "did not finish its save over" in bench.read("err") and "died" not in bench.read("err")


@pytest.mark.parametrize("folder", ["run", "run/20240101-10000{ATTEMPT}"])
@pytest.mark.parametrize("is_same", [True, False])
def test_an_identical_best_model_is_not_said_to_be_better(bench, folder, is_same):
    source = f"""
        save(f"{folder}/best.pt", optimizer=False, epoch=ATTEMPT)
        if ATTEMPT and {is_same}:  # an archive holds the time of its writing
            Path(f"{folder}/best.pt").write_bytes(Path("bytes").read_bytes())
        Path("bytes").write_bytes(Path(f"{folder}/best.pt").read_bytes())
        save(f"{folder}/last.pt", step=10 + ATTEMPT)
        ATTEMPT or die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0
    assert ("may be better" in bench.read("err")) != is_same
    assert not (is_same and stores(bench))


def test_a_finished_stage_that_would_skip_itself_is_not_said_to_run_again(bench):
    source = """
        stage, optimizer = sys.argv[1], Optimizer()
        for step in range(1, 1 if os.path.exists(f"{stage}/last.pt") else 21):
            optimizer.step(), print(f"step {step} loss 0.5", flush=True), time.sleep(0.03)
            (stage, step) != ("second", 15) or die()
        save(f"{stage}/last.pt", step=20)
    """
    assert run(bench, source, shell=f"{TRAIN} first && {TRAIN} second") == 137
    assert "A restart might also run" in bench.read("err") and "restart would" not in bench.read("err")


def test_a_refused_continue_is_not_called_interrupted(bench):
    source = """
        print("step 1 loss 0.5", flush=True)
        if not os.path.exists("fail"):
            sys.exit()
        Optimizer().step(), time.sleep(1)
        os.makedirs("run", exist_ok=True)
        Path("run/model_1.zip").write_bytes(bytes(1 << 16))
        print("saved to run/model_1.zip", flush=True)
        die()
    """
    (bench.folder / "fail").touch()
    assert [run(bench, source, *RESUME_ARGS, *again) for again in ((), ["--continue"])] == [137, 125]
    assert "Not continued after" in bench.read("err") and "Interrupted" not in bench.read("err")
    (bench.folder / "fail").unlink()
    assert run(bench, source, "--continue") == 0
    assert "Succeeded after" in bench.read("err")


@pytest.mark.parametrize(("flag", "words"), [("", "The last run of this command"), ("--other", "The last run in ")])
def test_another_commands_run_is_not_called_this_ones(bench, flag, words):
    source = 'print("step 1 loss 0.5", flush=True), die()'
    assert [run(bench, source, shell=f"{TRAIN} {each}", restart__max=0) for each in ("", flag)] == [137, 137]
    assert words in bench.read("err")


@pytest.mark.parametrize("after", ["", "|| echo failed >>failed.txt"])
def test_a_seed_that_fails_between_two_others_is_no_success_and_no_finished_training(bench, after):
    source = """
        optimizer = Optimizer()
        for step in range(1, 21):
            optimizer.step(), print(f"step {step} loss 0.5", flush=True), time.sleep(0.03)
            assert (sys.argv[1], step) != ("2", 15)
        save(f"run/{sys.argv[1]}/model.pt", step=20)
    """
    assert run(bench, source, shell=f"for seed in 1 2 3; do {TRAIN} $seed {after}; done") == 1
    assert bench.report()["attempts"] == 1 and "was done before it failed" not in bench.read("err")
    assert bench.report()["incidents"][0]["step"] is None  # the log's last is of the third seed


def test_a_later_scripts_bar_does_not_get_the_last_epoch_of_the_one_before(bench):
    source = """
        if sys.argv[1] == "train":
            sys.exit(print("Training epoch: 7"))
        for done in range(9):
            print(end=f"\\r {done}0%|#  | {done}/10 [00:01<00:01, 9.00it/s]", flush=True), time.sleep(0.05)
        assert False
    """
    assert run(bench, source, shell=f"{TRAIN} train; {TRAIN} test", restart__max=0) == 1
    assert "Crash" in bench.read("err") and "in epoch" not in bench.read("err")


def test_a_neighbours_saves_under_another_name_hide_no_hang(bench):
    source = """
        optimizer = Optimizer()
        for step in range(1, 11):
            optimizer.step(), print(f"step {step} loss 0.5", flush=True), time.sleep(0.05)
        save("run/own.pt", step=10)
        time.sleep(1000)
    """
    saving = "from saving import *\nwhile True: save('run/theirs.pt'), time.sleep(0.2)"
    neighbour = bench.spawn([sys.executable, "-c", saving], log="neighbour-")
    assert run(bench, source, stall__after=2, restart__max=0, restart__shutdown=1) == 124
    assert neighbour.poll() is None


def test_a_script_that_a_driver_runs_after_the_training_has_no_step(bench):
    (bench.folder / "sample.py").write_text("assert False")
    (bench.folder / "all.py").write_text(
        "import subprocess, sys\n"
        "[subprocess.run([sys.executable, each], check=True) for each in ('train.py', 'sample.py')]"
    )
    source = '[(Optimizer().step(), print(f"step {step}/9 loss 0.5", flush=True)) for step in range(1, 10)]'
    assert run(bench, source, shell=TRAIN.replace("train.py", "all.py"), restart__max=0) == 1
    assert bench.report()["incidents"][0]["step"] is None


@pytest.mark.parametrize(("is_saved_again", "folder"), [(False, "run"), (True, "run"), (True, "new_run")])
def test_a_restart_that_leaves_the_final_model_torn_is_no_success(bench, is_saved_again, folder):
    source = f"""
        if not ATTEMPT:
            print("step 24 loss 0.5", flush=True), save("run/model_24.pth", step=24)
            Path("run/model_final.pth").write_bytes(Path("run/model_24.pth").read_bytes()[:60])
            time.sleep(0.1), die()
        {is_saved_again} and save("{folder}/model_final.pth", step=24)
    """
    assert run(bench, source) == (0 if is_saved_again else 1)
    assert ("model_final.pth is torn" in bench.read("err")) != is_saved_again
