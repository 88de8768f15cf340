"""Resuming under `stallwatch run`, with real processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.checkpoints.scan import scan
from tests.checkpoints.builders import contents, cut
from tests.support import STALLWATCH, job_environment, stallwatch, wait_for, with_private_shm

JOBS = Path(__file__).parent / "jobs"
COUNTING = [sys.executable, JOBS / "counting.py"]
RESUME_ARGS = ["--resume-args", "--resume {checkpoint}"]
QUICK = ["--stall-after", "3s", "--set", "checkpoints.rescue=false"]  # these jobs resume from their own saves
WARNING = "sees no way to resume"


def supervised(folder, job, options):
    return with_private_shm([*STALLWATCH, "run", "--state-dir", folder / "state", *options, "--", *job])


def run(folder, job, *options, status=0, **variables):
    """Returns the report, with what stallwatch said."""
    environment = job_environment(**variables)
    done = subprocess.run(supervised(folder, job, options), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Internal error" not in done.stderr
    return json.loads(stallwatch("report", folder / "state", "--json").stdout) | {"said": done.stderr}


def count(folder, arguments, *options, status=0):
    return run(folder, [*COUNTING, *arguments.split()], "--set", "restart.backoff=0s", *options, status=status)


def noted(folder, field, name="starts"):
    return [json.loads(line)[field] for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def save_earlier(folder, steps):
    command = [*COUNTING, "--steps", str(steps), "--step-seconds", "0"]
    subprocess.run(command, cwd=folder, env=job_environment(STALLWATCH_ATTEMPT=0), check=True, capture_output=True)
    (folder / "starts.jsonl").unlink()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("script", "argument", "checkpoint"),
    [
        ("with_trainer.py", "a=out", "out/checkpoint-4"),
        ("with_lightning.py", "a=", "lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"),
    ],
    ids=["trainer", "lightning"],
)
def test_an_unedited_script_behind_a_shell_script_resumes_with_no_settings(tmp_path, script, argument, checkpoint):
    (tmp_path / "train.sh").write_text(f"'{sys.executable}' '{JOBS / script}' {argument}\n")
    report = run(tmp_path, ["sh", "train.sh"], *QUICK, FAULT="a:6:hang")
    [incident] = report["incidents"]
    assert (report["outcome"], incident["resumed_from"]) == ("succeeded", str(tmp_path / checkpoint))
    assert noted(tmp_path, "first_step", "trainings") == [4]
    assert f"Handed {tmp_path / checkpoint} to" in report["said"]
    assert WARNING not in report["said"]


@pytest.mark.torch
def test_a_finished_trainer_that_kept_only_an_earlier_best_is_not_trained_again(tmp_path):
    job = [sys.executable, JOBS / "with_lightning.py", "a=", "b="]
    report = run(tmp_path, job, *QUICK, status=124, FAULT="b:6:hang", BEST="1")
    assert noted(tmp_path, "first_step", "trainings") == [0]
    assert "might also run the earlier trainer of lightning_logs/version_0" in report["said"]


@pytest.mark.torch
def test_a_later_stage_resumes_and_the_finished_one_is_not_trained_again(tmp_path):
    report = run(tmp_path, [sys.executable, JOBS / "with_trainer.py", "a=first", "b=second"], *QUICK, FAULT="b:6:hang")
    assert [incident["resumed_from"] for incident in report["incidents"]] == [str(tmp_path / "second/checkpoint-4")]
    assert noted(tmp_path, "first_step", "trainings") == [0, 12, 4]


@pytest.mark.torch
def test_a_trainer_that_the_resume_argument_never_reaches_is_stopped(tmp_path):
    (tmp_path / "train.sh").write_text(f"'{sys.executable}' '{JOBS / 'with_trainer.py'}' a=out\n")
    report = run(tmp_path, ["sh", "train.sh"], *QUICK, *RESUME_ARGS, status=124, FAULT="a:6:hang", STEP_SECONDS=0.5)
    assert report["incidents"][-1]["cause"] == "resume-ignored"
    assert "trainer was given no checkpoint" in report["incidents"][-1]["summary"]
    assert (tmp_path / "out/checkpoint-4/trainer_state.json").stat().st_mtime < (tmp_path / "faulted").stat().st_mtime


@pytest.mark.slow
def test_a_job_killed_at_random_moments_of_saving_always_resumes_from_a_whole_checkpoint(tmp_path):
    arguments = "--resume newest --kills 10 --steps 60 --save-every 2 --keep 2"
    report = count(tmp_path, arguments)
    # The job loads its newest folder unchecked, and would die of a torn one before it noted its start.
    steps = noted(tmp_path, "step")
    assert len(steps) == report["attempts"] > 8
    assert steps == sorted(set(steps))
    chosen = [str(tmp_path / f"out/step-{step}") for step in steps[1:]]
    assert [incident["resumed_from"] for incident in report["incidents"]] == chosen
    assert len(list(tmp_path.glob("out/.stallwatch-aside/*.aside"))) > 4, "too few kills tore a checkpoint"


@pytest.mark.slow
def test_a_job_that_ignores_the_resume_is_stopped_before_its_first_save(tmp_path):
    report = count(tmp_path, "--save-every 40 --steps 99 --keep 1 --slow-restart --fault 82:crash", status=124)
    assert (report["outcome"], report["attempts"]) == ("gave-up", 2)
    assert (report["incidents"][-1]["cause"], report["incidents"][-1]["action"]) == ("resume-ignored", "stop")
    assert [(one.step, one.complete) for one in scan(str(tmp_path / "out"))] == [(80, True)]
    assert "resume-args" in report["said"] or "resume_args" in report["said"]


def test_the_resume_check_can_be_switched_off(tmp_path):
    count(tmp_path, "--fault 17:crash", "--set", "checkpoints.verify_resume=false")
    assert noted(tmp_path, "step") == [0, 0]


@pytest.mark.parametrize(("arguments", "options"), [("", RESUME_ARGS), ("--resume newest", [])], ids=["told", "picks"])
def test_a_checkpoint_that_looks_whole_but_does_not_load_gives_way_to_the_one_before(tmp_path, arguments, options):
    report = count(tmp_path, f"{arguments} --spoil 10 --fault 12:crash", *options)
    assert [Path(incident["resumed_from"]).name for incident in report["incidents"]] == ["step-10", "step-5"]
    assert noted(tmp_path, "step") == [0, 5]
    assert len(list(tmp_path.glob("out/.stallwatch-aside/*-step-10.aside"))) == 1


@pytest.mark.slow
def test_a_save_that_sigterm_sets_off_may_outlast_the_grace(tmp_path):
    count(tmp_path, "--resume newest --fault 12:hang", "--stall-after", "1s", "--set", "restart.grace=1s")
    assert noted(tmp_path, "step") == [0, 12]


@pytest.mark.slow
def test_a_rank_that_outlives_its_launcher_finishes_its_save_before_the_kill(tmp_path):
    launcher = """
        RANK=0 WORLD_SIZE=1 "$@" --resume newest --fault 10:save-slowly &
        if [ "$STALLWATCH_ATTEMPT" != 0 ]; then wait $!; exit; fi
        until [ -e out/step-10/model.pkl ]; do sleep 0.05; done
        kill -9 $$
    """
    (tmp_path / "launch.sh").write_text(launcher)
    run(tmp_path, ["sh", "launch.sh", *COUNTING])
    assert noted(tmp_path, "step") == [0, 10]
    assert not (tmp_path / "out/.stallwatch-aside").exists()


@pytest.mark.parametrize("arguments", [[], ["--output_dir", "out"]], ids=["folder from the log", "folder from a flag"])
def test_with_no_way_to_resume_the_warning_comes_at_the_first_save(tmp_path, arguments):
    command = supervised(tmp_path, [*COUNTING, *arguments, "--wait-for", "go"], [])
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, env=job_environment(), stdout=log, stderr=log)
    try:
        wait_for(lambda: WARNING in (tmp_path / "log").read_text(), "the warning", timeout=30)
        assert [path.name for path in (tmp_path / "out").iterdir()] == ["step-5"]
    finally:
        (tmp_path / "go").touch()
        assert process.wait() == 0
    assert (tmp_path / "log").read_text().count(WARNING) == 1


def test_checkpoints_from_before_the_run_are_left_alone(tmp_path):
    save_earlier(tmp_path, 40)
    for step in range(5, 35, 5):
        (tmp_path / f"out/step-{step}").rename(tmp_path / f"out/step-{step + 100}")
    cut(tmp_path / "out/step-130/model.pkl")
    before = contents(tmp_path / "out")
    report = count(tmp_path, "--fault 10:tear", *RESUME_ARGS)
    assert noted(tmp_path, "step") == [0, 5]
    assert before.items() <= contents(tmp_path / "out").items()
    assert "is from before this run and is left alone" in report["said"]
    assert WARNING not in report["said"]


def test_with_adopt_a_new_run_resumes_from_the_newest_whole_one(tmp_path):
    save_earlier(tmp_path, 15)
    cut(tmp_path / "out/step-15/optimizer.pkl")
    count(tmp_path, "--output_dir out", "--set", "checkpoints.adopt=true", *RESUME_ARGS)
    assert noted(tmp_path, "step") == [10]
    assert len(list(tmp_path.glob("out/.stallwatch-aside/*-step-15.aside"))) == 1


def test_adopt_says_when_it_has_no_folder_to_look_in(tmp_path):
    assert "nothing to adopt" in count(tmp_path, "--steps 1", "--set", "checkpoints.adopt=true")["said"]


@pytest.mark.parametrize("options", [RESUME_ARGS, []], ids=["with resume_args", "with no settings"])
def test_the_users_resume_argument_is_kept_at_first_and_then_replaced(tmp_path, options):
    save_earlier(tmp_path, 5)
    count(tmp_path, "--resume out/step-5 --fault 17:crash", *options)
    newest = str(tmp_path / "out/step-15")
    assert noted(tmp_path, "arguments") == [
        ["--resume", path, "--fault", "17:crash"] for path in ("out/step-5", newest)
    ]


@pytest.mark.slow
def test_a_script_that_reads_the_variable_resumes_and_draws_no_warning(tmp_path):
    (tmp_path / "train.sh").write_text('exec "$@" ${STALLWATCH_CHECKPOINT:+--resume "$STALLWATCH_CHECKPOINT"}')
    report = run(tmp_path, ["sh", "train.sh", *COUNTING, "--fault", "17:hang"], "--stall-after", "1s")
    assert noted(tmp_path, "step") == [0, 17]
    assert WARNING not in report["said"]
