"""What a restarted job is given, and what the user is told of it. Real processes, under `stallwatch run`."""

import pytest

from tests.resuming.jobs.saving import load
from tests.resuming.test_protection import RESUME_ARGS, TRAIN, bench, notes, run

__all__ = ["bench"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("optimizer", [False, True])
def test_a_resume_from_weights_alone_is_named_at_the_restart_and_at_the_end(bench, optimizer):
    assert run(bench, f'end_if_restarted(), save("run/model_5.pt", {optimizer}), die()', *RESUME_ARGS) == 0
    assert bench.read("err").count("o optimizer state was found in") == (0 if optimizer else 2)


@pytest.mark.parametrize(("numbers", "given"), [((0, 50, 100), "run/4711/model_100.pt"), ((0, 1, 2), "run/4711")])
def test_a_directory_named_by_a_job_id_is_not_taken_for_one_save(bench, numbers, given):
    run(bench, f'end_if_restarted(), [save(f"run/4711/model_{{n}}.pt") for n in {numbers}], die()')
    assert notes(bench) == [given]


def test_an_error_that_only_a_resumed_start_raises_is_laid_to_the_resume(bench):
    assert run(bench, 'assert not ATTEMPT; save("run/last.pt"), die()', *RESUME_ARGS) == 1
    assert bench.read("err").count("This start was a resume") == 1


ZIPS = """
    note(sys.argv[-1]), ATTEMPT and sys.exit()
    os.makedirs("run/ppo_1", exist_ok=True)
    for step in range(1, 200):
        print(f"step {step}/200 loss 0.5", flush=True), time.sleep(0.05)
        step == 40 and save("run/ppo_1/model_40.zip")
        step == 45 and die()
"""


def test_a_job_is_not_started_without_its_resume_arguments_over_saves_of_an_unknown_format(bench):
    assert (run(bench, ZIPS, *RESUME_ARGS, shell=TRAIN), notes(bench)) == (137, ["train.py"])
    assert "would start without --resume-args" in bench.read("err")
    assert "or it may be refused again" in bench.read("err")


@pytest.mark.parametrize(("options", "glob"), [((), "model_*.zip"), (("--checkpoints", "run"), "*/model_*.zip")])
def test_a_glob_of_their_names_is_enough_to_resume_from_them(bench, options, glob):
    run(bench, ZIPS, *RESUME_ARGS, *options, shell=TRAIN, checkpoints__glob=glob)
    assert notes(bench) == ["train.py", str(bench.folder / "run/ppo_1/model_40.zip")]


def test_an_epochs_save_is_not_outranked_by_an_older_one_with_a_higher_bare_number(bench):
    source = """
        end_if_restarted()
        for name in ("epoch-1", "epoch-2", "checkpoint-25", "epoch-3"):
            save(f"run/{name}.pt")
        die()
    """
    run(bench, source)
    assert notes(bench) == ["run/epoch-3.pt"]


def test_a_job_that_takes_up_a_later_epoch_from_its_first_batch_is_left_running(bench):
    source = """
        ATTEMPT and load(CHECKPOINT)
        optimizer = Optimizer()
        for epoch in range(3 if ATTEMPT else 1, 5):
            for batch in range(0, 10, 5):
                optimizer.step(5), print(f"Epoch {epoch}, batch {batch}, loss=0.5", flush=True), time.sleep(0.3)
                epoch == 4 and not ATTEMPT and die()
            save("run/last.pt")
    """
    assert run(bench, source) == 0


def test_a_job_that_opens_a_save_of_its_own_format_is_known_to_have_read_it(bench):
    source = ZIPS.replace("ATTEMPT and sys.exit()", "ATTEMPT and load(sys.argv[-1])")
    assert run(bench, source, *RESUME_ARGS, shell=TRAIN, checkpoints__glob="model_*.zip") == 124
    assert "It read its checkpoint, but counts from the start" in bench.read("err")


def test_a_glob_does_not_reach_a_neighbours_save_in_a_subfolder(bench):
    source = """
        end_if_restarted()
        subprocess.run("mkdir -p run/other; printf PK >run/other/model_5.zip", shell=True)
        die()
    """
    run(bench, source, "--checkpoints", "run", checkpoints__glob="model_*.zip")
    assert notes(bench) == ["None"] and (bench.folder / "run/other/model_5.zip").exists()


@pytest.mark.parametrize(
    ("rank", "adopt", "given"), [(0, False, "None"), (0, True, "run/model_5.pt"), (1, False, "run/model_5.pt")]
)
def test_a_first_rank_that_was_seen_to_save_nothing_does_not_get_a_neighbours_save(bench, rank, adopt, given):
    source = """
        end_if_restarted()
        Optimizer().step()
        subprocess.run([sys.executable, "-S", "-c", "from saving import *; save('run/model_5.pt')"])
        die()
    """
    run(bench, source, "--checkpoints", "run", shell=f"RANK={rank} {TRAIN}", checkpoints__adopt=str(adopt).lower())
    assert notes(bench) == [given] and (bench.folder / "run/model_5.pt").exists()
    assert ("--set checkpoints.adopt=true" in bench.read("err")) == (given == "None")


@pytest.mark.parametrize(("saved_at", "first", "status"), [(30, 1, 124), (30, 31, 0), (10, 11, 0)])
def test_the_resume_check_follows_one_bar_that_runs_through_announced_epochs(bench, saved_at, first, status):
    source = f"""
        optimizer = Optimizer()
        for step in range({first} if ATTEMPT else 1, 61):
            step % 10 == 1 and print(f"\\nepoch {{step // 10 + 1}}/6")
            optimizer.step(), time.sleep(0.1)
            print(end=f"\\rsteps: {{step * 100 // 60:3}}%|#  | {{step}}/60 [00:01<00:01, 10.0it/s, avr_loss=0.5]")
            if step == {saved_at} and not ATTEMPT:
                save("run/lora-000003.pt")
            if step == 35 and not ATTEMPT:
                die()
    """
    assert run(bench, source) == status


def test_a_checkpoint_comes_back_from_a_job_that_loads_it_counts_from_the_start_and_is_stopped(bench):
    source = """
        optimizer = Optimizer()
        if ATTEMPT:
            load("run/model.pt"), save("run/model.pt", optimizer=False, attempt=1)
        for step in range(1, 1000 if ATTEMPT else 31):
            optimizer.step(), print(f"step {step}/999 loss 0.5", flush=True), time.sleep(0.05)
        save("run/model.pt", optimizer=False, attempt=0), die()
    """
    assert run(bench, source) == 124
    assert load(bench.folder / "run/model.pt")["attempt"] == 0


def test_a_checkpoint_that_loaded_is_not_blamed_for_a_file_that_a_new_folder_lacks(bench):
    source = """
        if ATTEMPT:
            load(sys.argv[-1]), load(f"run/start{ATTEMPT}/best.pt")
        save("run/start0/ckpt_3.pt", epoch=3), save("run/start0/ckpt_8.pt", epoch=8), die()
    """
    assert run(bench, source, *RESUME_ARGS, restart__max=3) == 1
    assert bench.report()["attempts"] == 2 and (bench.folder / "run/start0/ckpt_8.pt").exists()


def test_the_checkpoint_before_a_torn_best_model_is_kept_in_its_place(bench):
    source = """
        save("run/checkpoint.pth", epoch=7 if ATTEMPT else 3)
        if not ATTEMPT:
            Path("run/model_best.pth").write_bytes(b"PK\\3\\4 torn"), die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0
    assert [load(path)["epoch"] for path in bench.folder.glob(".stallwatch-kept-*/*/run/checkpoint.pth")] == [3]
    assert "the weights of the torn best model" in bench.read("err")
