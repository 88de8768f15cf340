"""Protection takes one checkpoint's space, whatever the restarted job destroys."""

import pytest

from tests.resuming.jobs.saving import load
from tests.resuming.test_protection import RESUME_ARGS, bench, notes, run, stores

__all__ = ["bench"]
pytestmark = pytest.mark.slow

JOB = """
    def held():
        files = [each.stat() for each in Path().glob(".stallwatch-kept-*/**/*.pt")]
        return sum(each.st_size for each in files if each.st_nlink == 1) >> 22

    if not ATTEMPT:
        for step in (10, 20, 30, 40):
            save(f"{name}", step=step, attempt=0, padding=bytes(4 << 20))
        die()
    {destroy}
    Optimizer().step()
    while True:
        try:
            if held() <= 1:
                break
        except FileNotFoundError:
            pass
        time.sleep(0.05)
    note("within the limit")
    die()
"""
EMPTY = 'shutil.rmtree("run")'


def steps_left(bench):
    return sorted(load(path)["step"] for path in bench.folder.glob("run/**/*.pt"))


@pytest.mark.parametrize("name", ["run/ckpt_{step}.pt", "run/fold{step}/last.pt"], ids=["older saves", "folds"])
def test_a_restart_that_destroys_more_is_stopped_and_all_is_put_back(bench, name):
    assert run(bench, JOB.format(name=name, destroy=EMPTY)) == 124
    assert steps_left(bench) == [10, 20, 30, 40] and stores(bench) == []
    assert "has overwritten or removed" in bench.report()["summary"] and "--continue" in bench.read("err")


def test_a_job_that_is_started_anyway_keeps_its_latest_checkpoint_alone(bench):
    assert run(bench, JOB.format(name="run/ckpt_{step}.pt", destroy=EMPTY), checkpoints__verify_resume="false") == 137
    assert notes(bench) == ["within the limit"] and steps_left(bench) == [40]


def test_a_job_may_rotate_its_older_saves_away(bench):
    rotate = '[os.remove(f"run/ckpt_{step}.pt") for step in (10, 20, 30)]'
    assert run(bench, JOB.format(name="run/ckpt_{step}.pt", destroy=rotate)) == 137
    assert notes(bench) == ["within the limit"] and steps_left(bench) == [40]


def test_a_folder_that_a_restart_empties_before_it_loads_is_made_as_it_was(bench):
    source = """
        if ATTEMPT:
            shutil.rmtree("run"), os.mkdir("run")
            load(sys.argv[-1])
        for step in (10, 20, 30):
            save(f"run/{step}.ckpt", step=step), Path(f"run/{step}.hyps").write_text("a sample")
        save("run/model_best.pt", optimizer=False), os.symlink("20.ckpt", "run/best.ckpt")
        save("run/40.ckpt", step=40), os.symlink("40.ckpt", "run/latest.ckpt")
        note(*sorted(os.listdir("run")))
        die()
    """
    assert run(bench, source, *RESUME_ARGS) == 1
    assert sorted(each.name for each in bench.folder.glob("run/*")) == notes(bench)[0].split()
    assert load(bench.folder / "run/best.ckpt")["step"] == 20 and stores(bench) == []
