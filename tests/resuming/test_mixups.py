"""Where nothing shows beforehand that a job has several trainings, it is stopped before one gets another's state."""

import pytest

from tests.resuming.test_protection import RESUME_ARGS, TRAIN, bench, notes, run

__all__ = ["bench"]
pytestmark = pytest.mark.slow

BY_ARGUMENT = """
    given = sys.argv[-1] if "--resume" in sys.argv else None

    def read(path):
        return load(path)

    def train(name, start=None):
        state = read(given) if given else {"name": name, "step": 0}
        note(name, "from", state["name"], state["step"])
        optimizer = Optimizer()
        for step in range(state["step"] + 1, 4):
            optimizer.step()
            save(f"run/{name}/last.pt", name=name, step=step)
            if step == 2 and not ATTEMPT:
                die()
"""
ONE_PROCESS = {"a loop": 'for name in "ab":\n        train(name)', "two calls": 'train("a")\n    train("b")'}


@pytest.mark.parametrize("main", ONE_PROCESS.values(), ids=ONE_PROCESS)
def test_the_next_training_of_a_script_does_not_get_the_argument(bench, main):
    assert run(bench, f"{BY_ARGUMENT}\n    {main}", *RESUME_ARGS) == 124
    assert notes(bench) == ["a from a 0", "a from a 2"]
    assert "is loading it again at train.py:" in bench.report()["summary"]


def test_nor_does_the_next_call_of_a_script_that_a_driver_passes_its_arguments_to(bench):
    (bench.folder / "all.py").write_text(
        "import subprocess, sys\n"
        "[subprocess.run([sys.executable, 'train.py', name, *sys.argv[1:]], check=True) for name in 'ab']"
    )
    source = f"{BY_ARGUMENT}\n    train(sys.argv[1])"
    assert run(bench, source, *RESUME_ARGS, shell=TRAIN.replace("train.py", "all.py")) == 124
    assert notes(bench) == ["a from a 0", "a from a 2"]


def test_a_script_may_load_its_checkpoint_again_for_a_test(bench):
    assert run(bench, f'{BY_ARGUMENT}\n    train("a")\n    note(read(given)["step"])', *RESUME_ARGS) == 0
    assert notes(bench)[-1] == "3"


BY_VARIABLE = """
    import torch

    for fold in range(3):
        model, start = torch.nn.Linear(1, 1), 0
        optimizer = torch.optim.SGD(model.parameters())
        if path := os.environ.get("STALLWATCH_CHECKPOINT"):
            state = torch.load(path)
            if {loads}:
                model.load_state_dict(state["model"])
                start = state["step"]
        for step in range(start + 1, 4):
            optimizer.step()
            os.makedirs(f"run/fold{{fold}}", exist_ok=True)
            state = dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=step, fold=fold, start=start)
            time.sleep(0.01)
            torch.save(state, f"run/fold{{fold}}/last.pt")
            note(fold, start)
            if (fold, step, ATTEMPT) == ({fails_in}, 2, 0):
                die()
"""


@pytest.mark.torch
@pytest.mark.parametrize(("fails_in", "saves"), [(0, ["0 0", "0 2"]), (1, ["0 0", "1 0"])])
def test_a_loop_that_loads_the_variables_checkpoint_in_every_fold_saves_no_mixture(bench, fails_in, saves):
    assert run(bench, BY_VARIABLE.format(loads="True", fails_in=fails_in)) == 124
    assert sorted(set(notes(bench))) == saves


@pytest.mark.torch
def test_a_fold_may_look_at_whose_checkpoint_it_is(bench):
    assert run(bench, BY_VARIABLE.format(loads='state["fold"] == fold', fails_in=1)) == 0
    assert sorted(set(notes(bench))) == ["0 0", "1 0", "1 2", "2 0"]


@pytest.mark.parametrize(("second", "status"), [("range(1, 7)", 137), ("range(7, 13)", 0)], ids=["folds", "unfreezing"])
def test_trainings_that_save_under_one_name_are_not_restarted_with_the_later_ones_checkpoint(bench, second, status):
    source = f"""
        end_if_restarted()
        for epochs in (range(1, 7), {second}[:4]):
            optimizer = Optimizer()
            for epoch in epochs:
                optimizer.step(4), print(f"Epoch: {{epoch}} Train loss: 0.5", flush=True)
                time.sleep(0.3), save("run/model.pth", epoch=epoch)
        die()
    """
    assert run(bench, source, *RESUME_ARGS) == status
    assert notes(bench) == ([] if status else ["run/model.pth"])


def test_a_driver_that_went_on_after_a_failed_fold_is_not_restarted_with_the_next_ones_checkpoint(bench):
    (bench.folder / "all.py").write_text(
        "import os, sys\nfor fold in '01':\n    os.system(' '.join([sys.executable, 'train.py', fold, *sys.argv[1:]]))"
    )
    source = """
        note(sys.argv[1:])
        for epoch in range(6):
            Optimizer().step(), print(f"Epoch: {epoch}, train loss: 0.5", flush=True)
            assert (sys.argv[1], epoch) != ("0", 4)
            save(f"run/dkt_{sys.argv[1]}/model.ckpt", epoch=epoch)
    """
    assert run(bench, source, *RESUME_ARGS, shell=TRAIN.replace("train.py", "all.py")) == 1
    assert notes(bench) == ["['0']", "['1']"]


def test_a_job_whose_load_is_unseen_may_copy_its_own_saves(bench):
    source = """
        for epoch in range(4 * ATTEMPT, 4 * ATTEMPT + 4):
            save("run/last.pt", epoch=epoch), shutil.copyfile("run/last.pt", "copy")
        ATTEMPT or die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0
