import json
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.checkpoints.arguments import mentions_resume, with_resume_arguments

NEW = "/runs/a/checkpoint-10"


def resumed(command, resume_args, checkpoint=NEW):
    return with_resume_arguments(shlex.split(command), shlex.split(resume_args), checkpoint)


def words(text):
    return shlex.split(text.replace("NEW", NEW))


@pytest.mark.parametrize(
    ("typed", "resume_args", "expected"),
    [
        ("--lr 1", "--resume_from {checkpoint}", "--lr 1 --resume_from NEW"),
        ("--resume_from old --lr 1", "--resume_from {checkpoint}", "--resume_from NEW --lr 1"),
        ("--resume-from=old --lr 1", "--resume_from {checkpoint}", "--resume_from NEW --lr 1"),
        ("--resume_from a --resume_from b", "--resume_from={checkpoint}", "--resume_from=NEW"),
        ("--resume --lr 1", "--resume {checkpoint}", "--resume NEW --lr 1"),
        ("--resume seed=1", "--resume {checkpoint}", "--resume NEW seed=1"),
        ("--resume epoch=1.ckpt", "--resume {checkpoint}", "--resume NEW"),
        ("--resume config.yaml", "--resume", "--resume config.yaml"),
        ("--resume=false", "--resume", "--resume"),
        ("--resume_step 3", "--resume {checkpoint}", "--resume_step 3 --resume NEW"),
        ("+a.ckpt=null seed=1", "a.ckpt={checkpoint}", "+a.ckpt=NEW seed=1"),
        ("--load old", "--auto --load {checkpoint}", "--load NEW --auto"),
        ("--set lr=1", "--set resume={checkpoint}", "--set lr=1 --set resume=NEW"),
        ("--set lr=1 --set resume=old", "--set resume={checkpoint}", "--set lr=1 --set resume=NEW"),
        ("--lr 1 -- a b", "--resume {checkpoint}", "--lr 1 --resume NEW -- a b"),
        ("--lr 1", "{checkpoint}", "--lr 1 NEW"),
        ("--gpus 0 1 --config a OUTPUT_DIR out", "--resume", "--gpus 0 1 --resume --config a OUTPUT_DIR out"),
        ("--config a train.max_iter=4", "--resume {checkpoint}", "--resume NEW --config a train.max_iter=4"),
        ("--config a MODEL.DEPTH 4", "MODEL.WEIGHTS {checkpoint}", "--config a MODEL.DEPTH 4 MODEL.WEIGHTS NEW"),
        ("--config a fit", "--resume {checkpoint}", "--config a fit --resume NEW"),
    ],
)
def test_resume_arguments_are_added_or_replace_the_users(typed, resume_args, expected):
    assert resumed(f"python train.py {typed}", resume_args) == words(f"python train.py {expected}")


@pytest.mark.parametrize("launch", ["torchrun -r 3 train.py", "srun -r 3 -m block -- python -m train"])
def test_a_launchers_flag_of_the_same_name_stays(launch):
    assert resumed(launch, "-r {checkpoint}") == words(f"{launch} -r NEW")


def test_with_no_checkpoint_the_command_is_as_typed():
    assert resumed("train --resume old", "--auto --resume {checkpoint}", None) == ["train", "--resume", "old"]


def test_hydra_gets_a_name_with_an_equals_sign_in_quotes():
    assert resumed("train", "ckpt={checkpoint}", "/a/epoch=1.ckpt") == ["train", "ckpt='/a/epoch=1.ckpt'"]
    assert resumed("train", "--ckpt={checkpoint}", "/a/epoch=1.ckpt") == ["train", "--ckpt=/a/epoch=1.ckpt"]


@pytest.mark.parametrize(
    ("typed", "replaced"),
    [
        ("--resume_from_checkpoint /elsewhere/checkpoint-5", True),
        ("--resume-from-checkpoint=/runs/a/checkpoint-5", True),
        ("ckpt_path=/runs/a/checkpoint-5", True),
        ("--checkpoint /runs/a/checkpoint-5", True),
        ("--checkpoint /models/checkpoint-5", False),
        ("--model_name_or_path /runs/a/checkpoint-5", False),
        ("--resume_from_checkpoint auto", False),
        ("--resume True", False),
        ("--resume /runs/a", False),
        ("--load /runs/a --save /runs/a", False),
        ("--resume /runs/a/checkpoint-5/model.pt", False),
    ],
)
def test_the_users_own_resume_flag_moves_on_but_initial_weights_do_not(typed, replaced):
    expected = typed[: typed.index("/")] + NEW if replaced else typed
    assert resumed(f"python train.py {typed}", "") == shlex.split(f"python train.py {expected}")


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    for name in ("train", "prepare", "evaluate"):
        (folder / f"{name}.py").write_text(
            f"import json, sys\nopen('{name}.json', 'w').write(json.dumps(sys.argv[1:]))"
        )
    return folder


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "PY train.py --lr 1"],
        ["bash", "-e", "-o", "pipefail", "-c", "cd . && A=1 PY train.py --lr 1 2>&1 | tee log # it's done"],
        ["bash", "-ec", "PY prepare.py; PY train.py --lr 1 --resume 'o ld' > log\nPY evaluate.py && echo train"],
        ["env", "A=1", "sh", "-c", 'exec PY train.py \\\n --lr "$A";'],
        ["sh", "-c", "(PY train.py --lr $(echo 1 | cat)) & wait"],
        ["sh", "-c", 'PY train.py --lr 1 "$@"'],
        ["sh", "-c", 'PY train.py --lr 1 --resume old "$@"', "sh"],
        ["sh", "-c", 'exec "$@"', "sh", sys.executable, "train.py", "--lr", "1", "--resume=old"],
        ["sh", "-c", "sh -c 'PY train.py --lr 1'"],
    ],
)
def test_the_arguments_reach_the_script_through_a_shell_string(scripts, command):
    checkpoint = "/a b/it's $HOME;`x`"
    command = [word.replace("PY", f"{sys.executable} -S") for word in command]
    for old in scripts.glob("*.json"):
        old.unlink()
    subprocess.run(with_resume_arguments(command, ["--resume", "{checkpoint}"], checkpoint), cwd=scripts, check=True)
    received = {file.stem: json.loads(file.read_text()) for file in scripts.glob("*.json")}
    assert received.pop("train") == ["--lr", "1", "--resume", checkpoint]
    assert not any(received.values())


def test_the_users_own_flag_moves_on_inside_a_shell_string():
    command = ["bash", "-c", "cd $DIR && python run.py --resume_from_checkpoint out/checkpoint-5 >log"]
    assert with_resume_arguments(command, [], NEW)[2] == f"cd $DIR && python run.py --resume_from_checkpoint {NEW} >log"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["--resume", "--resume=a", "b", "--lr", "c=1", "-1", ""]), max_size=6))
def test_there_is_always_exactly_one_resume_argument(typed):
    once = with_resume_arguments(["python", "t.py", *typed], ["--resume", "{checkpoint}"], NEW)
    assert [word for word in once if word.startswith("--resume")] == ["--resume"]
    assert once[once.index("--resume") + 1] == NEW
    assert once.count("--lr") == typed.count("--lr")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python t.py --resume_from_checkpoint auto", True),
        ("python t.py --auto-resume", True),
        ("python t.py exp_manager.resume_if_exists=true", True),
        ("python t.py fit --ckpt_path last", True),
        ("bash -c 'python t.py --resume | tee log'", True),
        ("python t.py --save a --load a", True),
        ("python t.py --save a --load b", False),
        ("python t.py --no-resume", False),
        ("python t.py ckpt_path=null", False),
        ("python resume.py --data resumes --presume", False),
    ],
)
def test_mentions_resume(command, expected):
    assert mentions_resume(shlex.split(command)) == expected
