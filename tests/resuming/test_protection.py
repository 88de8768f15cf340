"""A restart costs no checkpoint, and gets the right one. Real processes, under `stallwatch run`."""

import shlex
import sys
import textwrap
from pathlib import Path

import pytest

from tests.harness import Bench
from tests.resuming.jobs.saving import load, save

pytestmark = pytest.mark.slow

PRELUDE = "import os, shutil, subprocess, sys, time\nfrom pathlib import Path\nfrom saving import *\n"
TRAIN = f"{shlex.quote(sys.executable)} train.py"
RESUME_ARGS = ("--resume-args", "--resume {checkpoint}")


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path)
    bench.environment["PYTHONPATH"] = str(Path(__file__).parent / "jobs")
    yield bench
    bench.close()


def run(bench, source, *options, shell=f"{TRAIN} --output_dir run", **settings):
    (bench.folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    return bench.run(["bash", "-c", shell], *options, **{"restart__backoff": 0, "restart__max": 1} | settings)


def notes(bench):
    return bench.read("notes").splitlines()


def stores(bench):
    return list(bench.folder.rglob(".stallwatch-kept-*"))


def test_a_job_that_cannot_resume_and_overwrites_its_only_file_gets_it_back(bench):
    source = """
        for epoch in range(1, 3 if ATTEMPT else 9):
            save("run/last.pt", epoch=epoch)
        die()
    """
    assert run(bench, source) == 137
    assert load(bench.folder / "run/last.pt")["epoch"] == 8
    assert [load(path)["epoch"] for path in bench.folder.glob("run/.stallwatch-aside/*.aside")] == [2]
    assert stores(bench) == []


@pytest.mark.parametrize("hook", ["true", "false"])
def test_a_checkpoint_survives_a_job_that_empties_its_folder_at_each_start(bench, hook):
    source = """
        note(CHECKPOINT and os.path.basename(CHECKPOINT))
        for step in (5,) if ATTEMPT else (10, 20):
            save(f"run/ckpt_{step}.pt", step=step)
        die()
    """
    run(bench, source, shell=f"rm -rf run; {TRAIN} --output_dir run", restart__max=2, hook=hook)
    assert notes(bench) == ["None", "ckpt_20.pt", "ckpt_20.pt"]
    assert load(bench.folder / "run/ckpt_20.pt")["step"] == 20


def test_the_protected_checkpoint_is_let_go_once_a_newer_one_is_complete(bench):
    source = """
        if not ATTEMPT:
            save("run/ckpt_5.pt", step=5), die()
        note(len(list(Path().glob(".stallwatch-kept-*/*/run/ckpt_5.pt"))))
        save("run/ckpt_10.pt", step=10), os.unlink("run/ckpt_5.pt")
        while list(Path().glob(".stallwatch-kept-*")):
            time.sleep(0.05)
    """
    assert run(bench, source, stall__startup=60) == 0
    assert notes(bench) == ["1"]
    assert [path.name for path in bench.folder.glob("run/*")] == ["ckpt_10.pt"]


def test_a_job_that_dies_while_it_overwrites_its_files_resumes_from_the_save_before(bench):
    source = """
        if ATTEMPT:
            sys.exit(note(load(CHECKPOINT)["step"], load("run/optimizer.pt")["step"]))
        for step in (5, 10):
            save("run/model.pt", step=step), save("run/optimizer.pt", step=step)
        save("run/model.pt", step=15), Path("run/optimizer.pt").write_bytes(b"PK\\3\\4"), die()
    """
    assert run(bench, source) == 0
    assert notes(bench) == ["10 10"]
    assert stores(bench) == []


def test_a_complete_export_that_the_job_has_overwritten_is_left_as_it_is(bench):
    source = """
        end_if_restarted()
        save("run/model.pt", step=5)
        save("run/model_final.pt", optimizer=False, step=5), save("run/model_final.pt", optimizer=False, step=10), die()
    """
    assert run(bench, source) == 0
    assert load(bench.folder / "run/model_final.pt")["step"] == 10


def test_a_first_save_after_a_restart_that_ends_between_two_files_is_undone(bench):
    source = """
        if ATTEMPT == 2:
            sys.exit(note(*(load(f"run/last.ckpt/{part}.pt")["step"] for part in ("model", "optimizer"))))
        for part in ("model", "optimizer")[: 2 - ATTEMPT]:
            save(f"run/last.ckpt/{part}.pt", step=5 + 5 * ATTEMPT)
        die()
    """
    assert run(bench, source, *RESUME_ARGS, restart__max=2) == 0
    assert notes(bench) == ["5 5"]


def test_new_weights_beside_an_old_optimizer_do_not_replace_the_protected_checkpoint(bench):
    source = """
        def save_parts(step, *parts):
            for part in parts:
                save(f"run/last.ckpt/{part}.pt", step=step)

        if ATTEMPT == 2:
            sys.exit(note(*(load(f"run/last.ckpt/{part}.pt")["step"] for part in ("model", "optimizer"))))
        save_parts(5 if ATTEMPT else 10, "model", "optimizer")
        if ATTEMPT:
            save_parts(15, "model")
        die()
    """
    assert run(bench, source, restart__max=2) == 0
    assert notes(bench) == ["10 10"]


@pytest.mark.parametrize(("repeated_to", "left"), [(5, 0), (20, 1)], ids=["partly", "to its end"])
def test_a_finished_fold_comes_back_unless_the_restart_repeats_it_to_its_end(bench, repeated_to, left):
    source = f"""
        shutil.rmtree("run", ignore_errors=True)
        save("run/fold0/last.pt", step={repeated_to} if ATTEMPT else 20, attempt=ATTEMPT)
        if not ATTEMPT:
            save("run/fold1/last.pt", step=10)
        die()
    """
    assert run(bench, source) == 137
    assert load(bench.folder / "run/fold0/last.pt").items() >= {"step": 20, "attempt": left}.items()
    assert load(bench.folder / "run/fold1/last.pt")["step"] == 10
    assert stores(bench) == []


def test_the_last_runs_checkpoint_is_still_protected_when_the_run_after_it_is_continued(bench):
    source = """
        start = len(list(Path().glob("start-*")))
        Path(f"start-{start}").touch()
        save(f"run/ckpt_{5 if start == 1 else 20}.pt", start=start)
        if start < 2:
            die()
    """
    assert [run(bench, source, *again, restart__max=0) for again in ((), (), ["--continue"])] == [137, 137, 0]
    assert [load(path)["start"] for path in bench.folder.glob(".stallwatch-kept-*/*/run/ckpt_20.pt")] == [0]


@pytest.mark.torch
def test_files_that_torch_and_safetensors_overwrite_natively_are_protected_by_links(bench):
    source = """
        import safetensors.torch, torch
        weights = {"w": torch.full((9_000_000,), float(ATTEMPT))}
        if ATTEMPT:
            note(*(path.stat().st_nlink for path in sorted(Path("run/step_5").iterdir())))
        os.makedirs("run/step_5", exist_ok=True)
        safetensors.torch.save_file(weights, "run/step_5/model.safetensors")
        torch.save({"optimizer": weights, "then": (lambda: 0) if ATTEMPT else 0}, "run/step_5/optimizer.pt")
        die()
    """
    assert run(bench, source) == 1
    assert notes(bench) == ["2 2"]
    import safetensors.torch
    import torch

    assert not torch.load(bench.folder / "run/step_5/optimizer.pt")["optimizer"]["w"].any()
    assert not safetensors.torch.load_file(bench.folder / "run/step_5/model.safetensors")["w"].any()


def test_an_observed_job_has_nothing_moved(bench):
    source = """
        save("run/last.pt", step=1)
        with open("run/last.pt", "rb") as first:
            save("run/last.pt", step=2), note(os.path.samestat(os.fstat(first.fileno()), os.stat("run/last.pt")))
    """
    assert run(bench, source, mode="observe") == 0
    assert notes(bench) == ["True"]


def test_a_hard_link_of_the_jobs_own_still_follows_an_overwrite(bench):
    source = """
        save("run/ckpt.pt", step=1), os.link("run/ckpt.pt", "run/latest.pt"), save("run/ckpt.pt", step=2)
    """
    assert run(bench, source) == 0
    assert load(bench.folder / "run/latest.pt")["step"] == 2


@pytest.mark.parametrize(("options", "starts"), [((), 1), (RESUME_ARGS, 2)], ids=["cannot resume", "resumes"])
def test_on_a_disk_with_no_room_only_a_job_that_resumes_is_started(bench, options, starts):
    source = """
        note("start")
        if not ATTEMPT:
            save("run/last.pt", step=5, padding=bytes(3 << 20)), save("run/last.pt", step=9, padding=bytes(3 << 20))
            die()
    """
    (bench.folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    command = bench.command([sys.executable, "train.py", "--output_dir", "run"], *options, restart__backoff=0)
    shell = f"mkdir run; mount -t tmpfs -o size=5m tmpfs run; {shlex.join(command)}"
    assert bench.spawn(["unshare", "-rm", "bash", "-c", shell]).wait(120) == (0 if options else 137)
    assert notes(bench) == ["start"] * starts
    assert "the disk has no room" in bench.read("err")
    assert ("--resume-args '--your-flag {checkpoint}', or --set" in bench.read("err")) == (not options)


def test_after_a_quota_was_exceeded_nothing_is_kept_beside_the_jobs_own_files(bench):
    source = """
        for step in (5, 10):
            save("run/last.pt", step=step + 10 * ATTEMPT)
        note(bool(list(Path().glob(".stallwatch-kept-*"))))
        if not ATTEMPT:
            raise OSError(122, "Disk quota exceeded")
    """
    assert [run(bench, source, *RESUME_ARGS, *again) for again in ((), ["--continue"])] == [1, 0]
    assert notes(bench) == ["True", "False"]


@pytest.mark.parametrize("finds_its_own", [False, True])
def test_the_same_command_after_a_give_up_keeps_the_last_runs_checkpoint_unless_it_goes_on_from_it(
    bench, finds_its_own
):
    source = f"""
        if not os.path.exists("run"):
            save("run/last.pt", step=20), die()
        save("run/last.pt", step=load("run/last.pt")["step"] + 5 if {finds_its_own} else 25, again=True)
    """
    assert [run(bench, source, restart__max=0) for _ in range(2)] == [137, 0]
    kept = list(bench.folder.glob(".stallwatch-kept-*/*/run/last.pt"))
    assert [load(path)["step"] for path in kept] == ([] if finds_its_own else [20])
    assert all(f"It is kept as {path}" in bench.read("err") for path in kept)


@pytest.mark.parametrize(
    ("own", "directory"),
    [([], "auto"), (["run/a_step5.pt"], "auto"), (["run/a_step5.pt"], "run")],
    ids=["before its first save", "after it", "in the directory that was given"],
)
def test_a_neighbours_checkpoints_are_neither_used_nor_moved(bench, own, directory):
    source = f"""
        end_if_restarted()
        for path in {own}:
            save(path, step=5)
        note("saved")
        while not os.path.exists("go"):
            time.sleep(0.02)
        die()
    """
    (bench.folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    supervisor = bench.start(
        [sys.executable, "train.py", "--output_dir", "run"], restart__backoff=0, checkpoints__dir=directory
    )
    bench.wait_for_text("notes", "saved")
    save(bench.folder / "run/b_step50.pt", step=50)
    (bench.folder / "run/b_step55.pt").write_bytes(b"PK\3\4")
    bench.touch("go")
    assert supervisor.wait(120) == 0
    assert notes(bench)[1:] == (own or ["None"])
    assert (bench.folder / "run/b_step55.pt").exists() and stores(bench) == []


def test_a_checkpoint_that_the_job_has_copied_by_cp_is_its_own(bench):
    source = """
        end_if_restarted()
        save("scratch/x.pt", step=5), os.mkdir("run")
        subprocess.run(["cp", "scratch/x.pt", "run/ckpt_5.pt"]), die()
    """
    assert run(bench, source) == 0
    assert notes(bench) == ["run/ckpt_5.pt"]


def test_one_argument_is_never_given_to_several_trials(bench):
    source = """
        note(*sys.argv[3:])
        for trial, step in ((0, 5), (0, 10), (1, 5)):
            save(f"run/{trial}/step_{step}.pt", step=step)
        die()
    """
    assert run(bench, source, *RESUME_ARGS) == 137
    assert notes(bench) == [""]
    assert f"several trainings (it has also saved to {bench.folder}/run/0)" in bench.read("err")


@pytest.mark.parametrize(
    ("failing", "starts"),
    [("a", ["a", "a --resume a/ckpt_10.pt", "b"]), ("b", ["a", "b", "b --resume b/ckpt_5.pt"])],
)
def test_in_a_chain_only_the_stage_that_saved_gets_the_argument_and_finished_ones_are_skipped(bench, failing, starts):
    source = f"""
        stage = sys.argv[1]
        note(" ".join(sys.argv[1:]).replace(os.getcwd() + "/", ""))
        step = 10 if stage == "a" else 5
        save(f"{{stage}}/ckpt_{{step}}.pt", step=step)
        if stage == "{failing}" and not ATTEMPT:
            die()
    """
    shell = f"export RUN=1 && {TRAIN} a > a.log && {TRAIN} b"
    assert run(bench, source, *RESUME_ARGS, "--checkpoints", ".", shell=shell) == 0
    assert notes(bench) == starts


@pytest.mark.parametrize(
    ("failing", "offers"),
    [("a", ["a None", "a a/vit_10.pt", "b None"]), ("b", ["a None", "b None", "a a/vit_10.pt", "b b/vit_5.pt"])],
)
def test_each_script_of_a_shell_script_finds_only_its_own_checkpoint_in_the_variable(bench, failing, offers):
    source = f"""
        stage = sys.argv[1]
        note(stage, CHECKPOINT and os.path.relpath(CHECKPOINT))
        if not CHECKPOINT:
            step = 10 if stage == "a" else 5
            save(path := f"{{stage}}/vit_{{step}}.pt", step=step), print("Saved checkpoint to", path)
        if stage == "{failing}" and not ATTEMPT:
            die()
    """
    (bench.folder / "job.sh").write_text(f"set -e\n{TRAIN} a\n{TRAIN} b\n")
    assert run(bench, source, shell="bash job.sh") == 0
    assert notes(bench) == offers
    assert stores(bench) == []


@pytest.mark.parametrize(
    ("job", "offers"),
    [
        ("for s in 1 2 3; do SEED=$s {train}; done", ["1 1/ckpt_10.pt", "2 2/ckpt_5.pt", "3 None"]),
        ("for s in 1 2 3; do {train} $s --at $(date +%N); done", ["1 1/ckpt_10.pt", "2 2/ckpt_5.pt", "3 None"]),
        ("{train} 0; {train} 2", ["0 None", "2 2/ckpt_5.pt"]),
    ],
    ids=["only a variable differs", "the command changes", "the first saves nothing"],
)
def test_a_continued_script_gives_no_training_anothers_checkpoint(bench, job, offers):
    source = """
        seed = os.environ.get("SEED") or sys.argv[1]
        if ATTEMPT:
            sys.exit(note(seed, CHECKPOINT and os.path.relpath(CHECKPOINT)))
        for step in {"1": (5, 10), "2": (5,)}.get(seed, ()):
            save(path := f"{seed}/ckpt_{step}.pt", step=step), print("Saved checkpoint to", path)
        if seed == "2":
            die()
    """
    (bench.folder / "job.sh").write_text("set -e\n" + job.format(train=TRAIN))
    starts = [run(bench, source, *again, shell="bash job.sh", restart__max=0) for again in ((), ["--continue"])]
    assert (starts, notes(bench)) == ([137, 0], offers)


@pytest.mark.parametrize("name", ["net.keras", "model_best.pt"])
def test_another_file_that_a_restart_overwrites_with_a_worse_one_is_kept_and_named(bench, name):
    source = f"""
        import json, stallwatch
        for step in (1, 2) if ATTEMPT else (10, 20):
            stallwatch.heartbeat(step)
            while json.loads(Path("state/live.json").read_text()).get("step") != step:
                time.sleep(0.05)
        save("run/{name}", optimizer=False, step=step, padding=bytes(2 << 20))
        if "{name}".endswith(".pt") and not ATTEMPT:
            save("run/last.pt", step=step)
        die()
    """
    assert run(bench, source, checkpoints__verify_resume=False, stall__after=100) == 137
    [kept] = bench.folder.glob(f".stallwatch-kept-*/*/run/{name}")
    assert load(kept)["step"] == 20 and f"It is kept as {kept}" in bench.read("err")


@pytest.mark.parametrize(
    ("name", "facts", "later", "is_kept"),
    [("model.pt", "acc=score", 0.6, True), ("model.pt", "acc=score", 0.95, False), ("best/model.bin", "", 0.95, True)],
    ids=["worse", "better", "unknown"],
)
def test_the_best_model_outlives_a_resumed_job_that_forgets_its_score(bench, name, facts, later, is_kept):
    source = f"""
        top = 0
        for epoch, score in [(3, {later})] if ATTEMPT else [(1, 0.9), (2, 0.8)]:
            if score > top:
                top = score
                save("run/{name}", optimizer=False, epoch=epoch, padding=bytes(2 << 20), {facts})
            save("run/last.pt", epoch=epoch)
        ATTEMPT or die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0
    kept = list(bench.folder.glob(f".stallwatch-kept-*/*/run/{name}"))
    assert [load(path)["epoch"] for path in kept] == [1] * is_kept
    assert ("may be better. It is kept as" in bench.read("err")) == is_kept == bool(stores(bench))


@pytest.mark.parametrize(("dump", "chosen"), [("state.pt", "run/epoch_2.pt"), ("epoch_3.pt", "run/epoch_3.pt")])
def test_what_an_errors_handler_saves_under_a_name_of_its_own_is_passed_over(bench, dump, chosen):
    source = f"""
        end_if_restarted()
        try:
            save("run/epoch_1.pt"), save("run/epoch_2.pt"), 1 / 0
        except Exception:
            save("run/{dump}"), die()
    """
    assert (run(bench, source), notes(bench)) == (0, [chosen])


@pytest.mark.parametrize("name", ["net.pth.tar-{}", "{:06}.tar"])
def test_a_torn_save_with_an_unusual_name_gives_way_to_the_one_before(bench, name):
    source = f"""
        end_if_restarted()
        save("run/{name.format(9)}"), save("run/{name.format(10)}")
        Path("run/{name.format(11)}").write_bytes(b"PK\\3\\4"), die()
    """
    assert (run(bench, source), notes(bench)) == (0, [f"run/{name.format(10)}"])
    assert not (bench.folder / "run" / name.format(11)).exists()


def test_a_result_file_that_a_restart_writes_again_is_kept(bench):
    source = """
        save("run/last.pt", step=5)
        Path("run/train_results.json").write_text("0.0" if ATTEMPT else "1.04")
        Path("run/args.json").write_text(str(sys.argv))
        ATTEMPT or die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0
    [kept] = bench.folder.glob(".stallwatch-kept-*/*/run/*")
    assert kept.read_text() == "1.04" and f"is kept as {kept}" in bench.read("err")


def test_a_log_that_a_restart_begins_anew_is_kept_and_one_that_grows_is_not(bench):
    source = """
        save("run/last.pt", step=5 + ATTEMPT)
        for path, mode in (("run/metrics.csv", "w"), ("run/all.csv", "a")):
            with open(path, mode) as file:
                file.write(f"{ATTEMPT}\\n" * 3)
        ATTEMPT or die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0
    [kept] = bench.folder.glob(".stallwatch-kept-*/*/run/*")
    assert (kept.name, kept.read_text()) == ("metrics.csv", "0\n0\n0\n") and f"is kept as {kept}" in bench.read("err")


def test_results_that_an_exit_trap_has_copied_are_not_replaced_by_a_restart(bench):
    shell = f"S=$(mktemp -d -p .); trap 'rm -rf results; cp -r $S results; rm -r $S' EXIT; {TRAIN} $S"
    source = 'save(f"{sys.argv[1]}/last.pt", step=5 if ATTEMPT else 20), print("step 20/40 loss 0.5"), 1 / 0'
    assert run(bench, source, shell=shell) == 1
    assert load(bench.folder / "results/last.pt")["step"] == 20
    assert "copies the job's saves to results" in bench.read("err")


def test_finished_folds_of_one_python_that_cannot_skip_them_are_not_trained_again(bench):
    source = """
        for fold, step in ((0, 20), (1, 10)):
            note(fold), save(f"run/fold{fold}/last.pt", step=step)
        die()
    """
    assert (run(bench, source), notes(bench)) == (137, ["0", "1"])
    assert "might also run the training of fold0 in run again" in bench.read("err")


def test_a_sweep_that_a_python_drives_is_not_run_again(bench):
    (bench.folder / "seed.py").write_text(f"{PRELUDE}note(sys.argv[1])\nint(sys.argv[1]) and die()\nsave('a/model.pt')")
    source = 'for seed in "01": subprocess.run([sys.executable, "seed.py", seed]).returncode and die()'
    assert (run(bench, source), notes(bench)) == (137, ["0", "1"])
    assert "might also run an earlier call of seed.py again" in bench.read("err")


def test_a_best_model_that_is_a_hard_link_is_kept(bench):
    source = """
        for name in ("last", "model_best"):
            Path(f"run/{name}.pt").unlink(missing_ok=True)
        save("run/last.pt", epoch=ATTEMPT), os.link("run/last.pt", "run/model_best.pt")
        ATTEMPT or die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0
    assert [load(path)["epoch"] for path in bench.folder.glob(".stallwatch-kept-*/*/run/model_best.pt")] == [0]


def test_a_script_that_would_delete_its_backup_of_the_experiment_before_is_not_run_again(bench):
    save(bench.folder / "run/last.pt", step=99)
    shell = f"if [ -d run ]; then rm -rf run.old; mv run run.old; fi; {TRAIN}"
    assert run(bench, 'save("run/last.pt", step=5), die()', shell=shell) == 137
    assert load(bench.folder / "run.old/last.pt")["step"] == 99
    assert "would delete run.old" in bench.read("err")


def test_weights_that_are_newer_than_the_optimizer_that_was_put_back_make_way(bench):
    source = """
        if ATTEMPT:
            sys.exit(note(*sorted(path.name for path in Path("run").glob("epoch_*")), load("run/recipe_state.pt")["n"]))
        for epoch in (1, 2):
            save(f"run/epoch_{epoch}/model.pt", optimizer=False), save("run/recipe_state.pt", n=epoch)
        save("run/epoch_3/model.pt", optimizer=False), Path("run/recipe_state.pt").write_bytes(b"PK\\3\\4"), die()
    """
    assert run(bench, source) == 0
    assert notes(bench) == ["epoch_1 epoch_2 2"]


def test_a_job_in_a_mount_namespace_of_its_own_gets_the_path_as_it_sees_it(bench):
    source = """
        if ATTEMPT:
            sys.exit(note(CHECKPOINT == sys.argv[-1], os.path.relpath(CHECKPOINT), load(CHECKPOINT)["step"]))
        save("inside/run/ckpt_5.pt", step=5)
        while "mounts" not in Path("state/run.json").read_text():
            time.sleep(0.05)
        die()
    """
    (bench.folder / "job.sh").write_text(f'mount --bind host inside; {TRAIN} --output_dir inside/run "$@"')
    assert run(bench, source, *RESUME_ARGS, shell="mkdir -p host inside; unshare -rm bash job.sh") == 0
    assert notes(bench) == ["True inside/run/ckpt_5.pt 5"]
    assert bench.report()["incidents"][0]["resumed_from"] == str(bench.folder / "host/run/ckpt_5.pt")


@pytest.mark.parametrize("source", ["checkpoint.pth.tar", "other.pth.tar"])
def test_a_best_model_whose_copy_was_cut_short_is_made_again_only_from_its_source(bench, source):
    script = f"""
        if not ATTEMPT:
            save("other.pth.tar", epoch=1, padding="x" * 999)
            save("run/checkpoint.pth.tar", epoch=4, padding="y" * 999)
            whole = Path("{"run/" * source.startswith("check")}{source}").read_bytes()
            Path("run/model_best.pth.tar").write_bytes(whole[:600]), die()
        load(CHECKPOINT), save("run/checkpoint.pth.tar", epoch=5)
    """
    assert run(bench, script) == 0
    best = [load(path)["epoch"] for path in bench.folder.glob("run/model_best*")]
    assert best == ([4] if source.startswith("check") else [])


def test_the_pointer_comes_back_after_a_job_that_began_again(bench):
    source = """
        for epoch in range(1, 2 if ATTEMPT else 6):
            save(f"run/epoch_{epoch}.pth", epoch=epoch)
            Path("run/last_checkpoint").write_text(os.path.abspath(f"run/epoch_{epoch}.pth"))
            Path("run/iter.txt").write_text(str(epoch))
        die()
    """
    assert run(bench, source) == 137
    assert bench.read("run/last_checkpoint").endswith("run/epoch_5.pth") and bench.read("run/iter.txt") == "5"
    assert stores(bench) == []


def test_a_checkpoint_from_before_a_lost_node_outlasts_a_start_from_scratch(bench):
    """The journal of the lost attempt ends at an early step, which the next attempt soon passes."""
    source = """
        if not ATTEMPT:
            print("step 1 loss 0.5\\nstep 2 loss 0.5"), time.sleep(1), save("run/last.pt", step=2)
            while '"written"' not in Path("state/run.json").read_text():
                time.sleep(0.02)
            save("run/last.pt", step=90), note("saved"), time.sleep(600)
        print(*(f"step {step} loss 0.5" for step in range(1, 7)), sep="\\n"), time.sleep(1)
        save("run/last.pt", step=6), die()
    """
    (bench.folder / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    job = [sys.executable, "train.py", "--output_dir", "run"]
    supervisor = bench.start(job)
    bench.wait_for_text("notes", "saved")
    supervisor.kill(), bench.kill_all(), supervisor.wait()
    assert bench.run(job, restart__max=0) == 137
    assert load(bench.folder / "run/last.pt")["step"] == 90


def test_a_counter_that_another_program_writes_beside_the_checkpoint_is_left_alone(bench):
    source = """
        for epoch in range(1, 2 if ATTEMPT else 6):
            save(f"run/epoch_{epoch}.pth", epoch=epoch)
        subprocess.run(f"echo {ATTEMPT} > run/iter.txt", shell=True), die()
    """
    assert run(bench, source) == 137 and bench.read("run/iter.txt") == "1\n"


def test_a_torn_checkpoint_is_not_replaced_by_numbered_weights(bench):
    source = """
        end_if_restarted()
        save("run/checkpoint0002.pth", optimizer=False)
        save("run/checkpoint.pth", epoch=4), os.truncate("run/checkpoint.pth", 40), die()
    """
    run(bench, source)
    assert notes(bench) == ["run/checkpoint0002.pth"] and not (bench.folder / "run/checkpoint.pth").exists()


def test_a_job_that_reads_its_unnumbered_checkpoint_finds_one_though_that_was_torn(bench):
    source = """
        if ATTEMPT:
            note(load("run/checkpoint.pth")["epoch"]), sys.exit()
        save("run/checkpoint.pth", epoch=3), save("run/checkpoint0002.pth", epoch=3)
        save("run/checkpoint.pth", epoch=4), os.truncate("run/checkpoint.pth", 40), die()
    """
    assert run(bench, source) == 0 and notes(bench) == ["3"]


@pytest.mark.parametrize(
    ("restart", "status"),
    [("print('It exists already')", 124), ("load(CHECKPOINT), print('It exists already')", 0), ("print('Done')", 0)],
)
def test_a_restart_that_neither_loads_nor_trains_is_no_success(bench, restart, status):
    source = f"""
        if ATTEMPT:
            {restart}
            sys.exit()
        save("run/epoch_1.pt", epoch=1)
        while "epoch_#.pt" not in Path(os.environ["STALLWATCH_STATE_DIR"], "run.json").read_text():
            time.sleep(0.05)
        for step in range(1, 30):
            print(f"step {{step}} loss 0.5", flush=True), time.sleep(0.02)
        die()
    """
    assert run(bench, source) == status


@pytest.mark.parametrize(("name", "stays"), [("g", False), ("weights", True)])
def test_a_network_whose_partner_is_torn_leaves_with_it(bench, name, stays):
    source = f"""
        end_if_restarted()
        for step in (8, 16, 24):
            save(f"run/{name}_{{step}}.pt", optimizer=False), save(f"run/do_{{step}}.pt", steps=step)
        os.truncate("run/do_24.pt", 40), die()
    """
    run(bench, source)
    assert (bench.folder / f"run/{name}_24.pt").exists() is stays and not (bench.folder / "run/do_24.pt").exists()
    assert notes(bench) == ["run/do_16.pt"]


@pytest.mark.parametrize(("partners", "stays"), [((8, 16), False), ((0, 16), True)], ids=["due", "saved more rarely"])
def test_a_network_whose_partner_was_never_begun_is_moved_if_that_was_due(bench, partners, stays):
    source = f"""
        end_if_restarted()
        for step in (0, 8, 16, 24):
            save(f"run/g_{{step}}.pt", optimizer=False), step in {partners} and save(f"run/do_{{step}}.pt", steps=step)
        die()
    """
    run(bench, source)
    assert (bench.folder / "run/g_24.pt").exists() is stays and notes(bench) == ["run/do_16.pt"]


def test_a_save_without_its_usual_sidecar_is_passed_over_and_left_in_place(bench):
    source = """
        end_if_restarted()
        for epoch in range(4):
            save(f"run/{epoch}.pt", optimizer=False), epoch == 3 and die()
            Path(f"run/{epoch}.yaml").write_text(f"epoch: {epoch}")
    """
    run(bench, source)
    assert notes(bench) == ["run/2.pt"] and (bench.folder / "run/3.pt").exists()


def test_a_job_that_begins_again_over_saves_of_an_unknown_format_is_stopped(bench):
    source = """
        import json
        optimizer = Optimizer()
        for step in range(1, 21):
            optimizer.step(), print(f"step {step} loss 0.5", flush=True)
            while step == (3 if ATTEMPT else 19) and json.loads(Path("state/live.json").read_text())["step"] != step:
                time.sleep(0.05)
            while ATTEMPT and step == 3:
                optimizer.step(), time.sleep(0.05)
            step % 10 or save(f"run/model_{step}.h5", attempt=ATTEMPT)
        die()
    """
    assert run(bench, source) == 124 and "(resume-ignored)" in bench.read("err")
    assert [load(path)["attempt"] for path in bench.folder.glob("run/*.h5")] == [0, 0]


@pytest.mark.parametrize(("score", "is_told"), [(0.6, True), (0.95, False)])
def test_a_better_best_model_in_the_folder_of_an_earlier_start_is_named(bench, score, is_told):
    source = f"""
        folder = f"run/20240101-10000{{ATTEMPT}}"
        save(f"{{folder}}/best.pt", optimizer=False, acc={score} if ATTEMPT else 0.9)
        save(f"{{folder}}/last.pt", step=10 + ATTEMPT)
        ATTEMPT or die()
    """
    assert run(bench, source, *RESUME_ARGS) == 0 and stores(bench) == []
    assert ("run/20240101-100000/best.pt, may be better than" in bench.read("err")) == is_told
