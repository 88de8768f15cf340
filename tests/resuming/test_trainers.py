"""The hand-over, with the real frameworks. Each attempt is a fork, so that they are imported once."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import job_environment

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("hand-over")]

JOBS = Path(__file__).parent / "jobs"
TRAINER, LIGHTNING, COMPOSER = (JOBS / f"with_{name}.py" for name in ("trainer", "lightning", "composer"))
VERSION_0 = "lightning_logs/version_0/checkpoints"


@pytest.fixture(scope="module")
def server():
    modules = ["transformers.trainer_seq2seq", "deepspeed", "lightning.pytorch", "pytorch_lightning", "bare_composer"]
    command = [sys.executable, JOBS / "fork_server.py", *modules]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True, env=job_environment()) as process:
        yield process


class Run:
    def __init__(self, server, folder):
        self.server, self.folder, self.number = server, folder, 0

    def start(self, script, *arguments, checkpoint=None, status=0, same_attempt=False, **variables):
        """Runs the script, and returns each training's first step."""
        self.number -= same_attempt
        environment = {"STALLWATCH_ATTEMPT": str(self.number), "STALLWATCH_STATE_DIR": str(self.folder / "state")}
        self.number += 1
        if checkpoint:
            assert (self.folder / checkpoint).exists()
            environment |= {"STALLWATCH_CHECKPOINT": str(self.folder / checkpoint), "STALLWATCH_AUTO_RESUME": "1"}
        for name in ("events", "trainings"):
            (self.folder / f"{name}.jsonl").write_text("")
        request = {"cwd": self.folder, "arguments": [script, *arguments], "environment": environment | variables}
        print(json.dumps(request, default=str), file=self.server.stdin, flush=True)
        assert int(self.server.stdout.readline()) == status, (self.folder / "log").read_text()
        return [training["first_step"] for training in self.read("trainings")]

    def read(self, name):
        return [json.loads(line) for line in (self.folder / f"{name}.jsonl").read_text().splitlines()]

    def events(self, kind, field):
        return [event[field] for event in self.read("events") if event["event"] == kind]


@pytest.fixture
def run(server, tmp_path):
    return Run(server, tmp_path)


@pytest.mark.parametrize("given", [[], [False], [True], ["out/checkpoint-8"], ["older"]])
def test_trainer_gets_the_checkpoint_whatever_the_script_passed(run, given):
    run.start(TRAINER, "a=out", FAULT="a:9:die", status=1)
    assert run.events("trainer", "directory") == [str(run.folder / "out")]
    (run.folder / "older").mkdir()
    assert run.start(TRAINER, "a=out", checkpoint="out/checkpoint-4", GIVEN=json.dumps(given)) == [4]
    assert run.events("resumed", "checkpoint") == [str(run.folder / "out/checkpoint-4")]


def test_a_newer_checkpoint_that_the_script_found_elsewhere_is_kept(run):
    run.start(TRAINER, "a=out", FAULT="a:9:die", status=1)
    (run.folder / "out/checkpoint-8").rename(run.folder / "newer")
    assert run.start(TRAINER, "a=out", checkpoint="out/checkpoint-4", GIVEN='["newer"]') == [8]
    assert not run.events("resumed", "name")


@pytest.mark.parametrize(
    ("script", "checkpoint"),
    [(TRAINER, "checkpoint-4"), (LIGHTNING, "epoch=0-step=4.ckpt"), (COMPOSER, "ep0-ba4-rank0.pt")],
    ids=["trainer", "lightning", "composer"],
)
def test_it_ends_on_an_unbroken_runs_weights_and_switched_off_says_that_it_starts_afresh(run, script, checkpoint):
    options = {"OPTIONS": '{"save_overwrite": true}'} if script == COMPOSER else {}
    run.start(script, "a=out")
    [unbroken] = run.read("trainings")
    assert run.start(script, "a=out", checkpoint=f"out/{checkpoint}") == [4]
    assert run.read("trainings")[0]["weights"] == unbroken["weights"]
    assert run.start(script, "a=out", checkpoint=f"out/{checkpoint}", STALLWATCH_AUTO_RESUME="0", **options) == [0]
    assert run.events("from-scratch", "checkpoint") == [str(run.folder / "out" / checkpoint)]


def test_a_script_that_resumes_by_itself_is_not_said_to_start_afresh(run):
    run.start(TRAINER, "a=out", FAULT="a:5:die", status=1)
    assert run.start(TRAINER, "a=out", checkpoint="out/checkpoint-4", STALLWATCH_AUTO_RESUME="0", GIVEN="[true]") == [4]
    assert not run.events("from-scratch", "checkpoint")


def test_only_the_trainer_whose_folder_it_is_in_gets_it(run):
    run.start(TRAINER, "a=out", "b=out/b", FAULT="b:5:die", status=1)
    assert run.start(TRAINER, "a=out", "b=out/b", checkpoint="out/b/checkpoint-4") == [0, 4]


def test_another_frameworks_checkpoint_in_the_folder_is_not_handed_over(run):
    run.start(LIGHTNING, "a=out")
    assert run.start(TRAINER, "a=out", checkpoint="out/epoch=0-step=4.ckpt") == [0]
    assert run.start(LIGHTNING, "a=out", checkpoint="out/checkpoint-4") == [0]


def test_of_two_folds_in_one_folder_the_second_never_gets_the_firsts(run):
    run.start(TRAINER, "a=out", "b=out", FAULT="a:5:die", status=1)
    assert run.start(TRAINER, "a=out", "b=out", checkpoint="out/checkpoint-4") == [4, 0]


def test_of_two_folds_in_one_folder_the_first_never_gets_the_seconds(run):
    run.start(TRAINER, "a=out", "b=out", FAULT="b:5:die", status=1)
    # The first fold then overwrites it, so it is no longer the second's either.
    assert run.start(TRAINER, "a=out", "b=out", checkpoint="out/checkpoint-4") == [0, 0]
    assert run.events("not-resumed", "reason")[0] == "it belongs to training 2 in that folder, and this is training 1"


def test_a_trainer_whose_folder_is_named_for_the_time_of_its_start_resumes(run):
    today = time.strftime("%Y-%m-%d")
    run.start(TRAINER, f"a=out/{today}/10-00-00", FAULT="a:5:die", status=1)
    assert run.start(TRAINER, f"a=out/{today}/10-00-30", checkpoint=f"out/{today}/10-00-00/checkpoint-4") == [4]


def test_a_folder_named_for_another_day_is_another_trainings(run):
    first, second = (time.strftime("out/2020-%m-%d", time.localtime(time.time() - ago)) for ago in (86400, 0))
    run.start(TRAINER, f"a={first}", FAULT="a:5:die", status=1)
    assert run.start(TRAINER, f"a={second}", checkpoint=f"{first}/checkpoint-4") == [0]


@pytest.mark.parametrize(("fault", "checkpoint", "first_step"), [("b:5", 4, 4), ("b:1", 12, 0)], ids=["its", "not its"])
def test_after_a_skipped_round_a_trainer_gets_only_its_own_checkpoint(run, fault, checkpoint, first_step):
    run.start(TRAINER, "a=out", "b=out", FAULT=f"{fault}:die", status=1)
    assert run.start(TRAINER, "a=out", "b=out", checkpoint=f"out/checkpoint-{checkpoint}", SKIP="a") == [first_step]


def test_a_finished_lightning_fold_is_not_trained_again(run):
    run.start(LIGHTNING, "a=", "b=", FAULT="b:5:die", status=1)
    [finished] = run.folder.glob(f"{VERSION_0}/*step=12.ckpt")
    checkpoint = "lightning_logs/version_1/checkpoints/epoch=0-step=4.ckpt"
    assert run.start(LIGHTNING, "a=", "b=", checkpoint=checkpoint, STALLWATCH_FINISHED=str(finished)) == [4]
    assert run.events("resumed", "checkpoint") == [str(finished), str(run.folder / checkpoint)]


@pytest.mark.parametrize(("script", "variables"), [(TRAINER, {}), (LIGHTNING, {"TUNE": "1"})])
def test_a_trainer_says_when_its_training_has_ended(run, script, variables):
    run.start(script, "a=out", "b=out/b", FAULT="b:5:die", status=1, **variables)
    assert run.events("trained", "step") == [12]


def test_a_search_is_left_alone(run):
    run.start(TRAINER, "a=out")
    # Trainer rejects a trial of no search library, but only after it would have loaded.
    run.start(TRAINER, "a=out", checkpoint="out/checkpoint-4", GIVEN='[null, "trial"]', status=2)
    assert "Unknown type for trial" in (run.folder / "log").read_text()
    assert {event["event"] for event in run.read("events")}.isdisjoint({"trainer", "resumed", "not-resumed"})


def test_an_adopted_checkpoint_goes_to_the_first_training(run):
    run.start(TRAINER, "a=out", STALLWATCH_STATE_DIR="another")
    assert run.start(TRAINER, "a=out", "b=out", checkpoint="out/checkpoint-8", same_attempt=True) == [8, 0]


def test_a_state_directory_that_cannot_be_written_does_not_stop_the_job(run):
    (run.folder / "state").touch()
    run.start(TRAINER, "a=out", FAULT="a:5:die", status=1)
    assert run.start(TRAINER, "a=out", "b=out", checkpoint="out/checkpoint-4") == [4, 0]


@pytest.mark.parametrize(
    "variables",
    [{}, {"PACKAGE": "pytorch_lightning"}, {"TUNE": "1"}, {"OPTIONS": '{"strategy": "ddp_fork", "devices": 2}'}],
    ids=["plain", "old name", "after lr_find", "in child processes"],
)
def test_lightning_resumes_from_an_earlier_version_folder(run, variables):
    run.start(LIGHTNING, "a=", FAULT="a:5:die", status=2 if "OPTIONS" in variables else 1, **variables)
    assert set(run.events("trainer", "directory")) == {str(run.folder / VERSION_0)}
    assert run.start(LIGHTNING, "a=", checkpoint=f"{VERSION_0}/epoch=0-step=4.ckpt", **variables) == [4]


@pytest.mark.parametrize("by_own_flag", [False, True])
def test_lightning_remembers_its_best_model_in_a_new_version_folder(run, by_own_flag):
    best = f"{VERSION_0}/epoch=0-step=4.ckpt"
    run.start(LIGHTNING, "a=", FAULT="a:5:die", status=1, BEST="1")
    fit = {"ckpt_path": str(run.folder / best), "weights_only": False} if by_own_flag else {}
    assert run.start(LIGHTNING, "a=", checkpoint=best, BEST="1", FIT=json.dumps(fit)) == [4]
    assert f"best {best}" in (run.folder / "log").read_text()


def test_lightning_gets_it_in_a_folder_that_the_model_chose(run):
    run.start(LIGHTNING, "a=first", "b=second", FAULT="b:9:die", status=1)
    assert run.start(LIGHTNING, "a=first", "b=second", checkpoint="second/epoch=1-step=8.ckpt") == [0, 8]


def test_two_stages_as_two_commands_each_keep_their_own(run):
    checkpoint = "lightning_logs/version_1/checkpoints/epoch=0-step=4.ckpt"
    run.start(LIGHTNING, "a=")
    run.start(LIGHTNING, "b=", FAULT="b:5:die", status=1, same_attempt=True)
    assert run.start(LIGHTNING, "a=", checkpoint=checkpoint) == [0]
    assert run.start(LIGHTNING, "b=", checkpoint=checkpoint, same_attempt=True) == [4]
    # Also when the job's shell script skips the stage that is done.
    assert run.start(LIGHTNING, "b=", checkpoint=checkpoint) == [4]


def test_a_neighbours_version_folder_is_not_resumed_from(run):
    run.start(LIGHTNING, "a=", FAULT="a:5:die", status=1)
    shutil.copytree(run.folder / VERSION_0, run.folder / "lightning_logs/version_1/checkpoints")
    theirs = "lightning_logs/version_1/checkpoints/epoch=0-step=4.ckpt"
    os.utime(run.folder / theirs)
    assert run.start(LIGHTNING, "a=", checkpoint=theirs) == [0]
    assert run.events("not-resumed", "reason") == ["another job wrote it"]


def test_composers_autoresume_gives_way_to_an_earlier_checkpoint(run):
    options = json.dumps({"autoresume": True, "run_name": "a"})
    run.start(COMPOSER, "a=out", FAULT="a:9:die", status=1, OPTIONS=options)
    assert run.start(COMPOSER, "a=out", checkpoint="out/ep0-ba4-rank0.pt", OPTIONS=options) == [4]


def test_saves_are_announced_and_torch_is_otherwise_as_it_was(run):
    script = run.folder / "saving.py"
    script.write_text(
        """
import io, pathlib, pickle, traceback, torch, torch.distributed.checkpoint as dcp
x = torch.ones(2)
torch.save(x, "a.pt")
torch.save(x, f=pathlib.Path("b.pt"))
with open("c.pt", "wb") as file:
    torch.save(x, file)
torch.save(x, io.BytesIO())
dcp.save({"x": x}, checkpoint_id="d")
assert torch.load("c.pt").equal(x) and pickle.loads(pickle.dumps(torch.save)) is torch.save
try:
    torch.save(lambda: 0, io.BytesIO())
except Exception:
    assert "stallwatch_hook" not in traceback.format_exc()
@torch.compile(backend="eager")
def step(x):
    torch.save(x + 1, "e.pt")
    return x * 2
assert step(x).equal(x * 2) and torch.load("e.pt").equal(x + 1)
"""
    )
    run.start(script)
    saved = {os.path.relpath(path, run.folder) for path in run.events("saved", "path")}
    assert saved == {"a.pt", "b.pt", "c.pt", "d/__0_0.distcp", "d/.metadata", "e.pt"}
    assert "stallwatch" not in (run.folder / "log").read_text()


def test_a_dataset_saved_as_many_tensors_is_not_announced_file_by_file(run):
    script = run.folder / "saving.py"
    script.write_text("import torch\nfor n in range(500): torch.save(n, f'{n}.pt')\ntorch.save(0, 'model.pt')")
    run.start(script)
    assert len(run.events("saved", "path")) < 100
    assert run.events("saved", "path")[-1] == str(run.folder / "model.pt")
