"""Status 0 means that the work was done: crashes that a shell hides, later stages, signals and early ends."""

import signal

import pytest

from tests.harness import line_of

pytestmark = pytest.mark.slow

TRAIN = "steps(1, 30, 0.04)\n"
QUICK = {"restart__backoff": 0}


def story(bench):
    report = bench.report()
    return report["outcome"], [(each["cause"], each["action"]) for each in report["incidents"]]


def shell(bench, code, **scripts):
    """The command for a shell string, in which `{name}` runs the script of that name."""
    commands = {name: " ".join(bench.script(source, f"{name}.py")) for name, source in scripts.items()}
    return ["bash", "-c", code.format(**commands)]


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("{train} 2>&1 | tee log", "1 / 0"),
        ("{train} | tee log", "exit(3)"),
        ("{train} | tee log", "os.kill(os.getpid(), signal.SIGKILL)"),
    ],
)
def test_a_crash_that_the_shell_hides_is_restarted(bench, code, failure):
    job = shell(bench, code, train=f"{TRAIN}ATTEMPT or {failure}")
    assert bench.run(job, **QUICK) == 0 and [action for _, action in story(bench)[1]] == ["restart"]


def test_a_crash_at_start_up_fails_the_run_though_its_output_goes_to_a_file(bench):
    assert bench.run(shell(bench, "{train} > log 2>&1; echo done", train="import no_such_module")) == 1
    assert story(bench)[0] == "failed"


def test_a_failure_that_the_shell_makes_good_is_no_crash(bench):
    code = "{probe} || true; {train} 64 || {train} 32; {probe} || true"
    job = shell(bench, code, probe="import no_such_module", train=f"{TRAIN}assert sys.argv[1] == '32'")
    assert bench.run(job) == 0 and story(bench) == ("succeeded", [])


@pytest.mark.parametrize(("ending", "status"), [("open('missing')", 1), ("hang()", 124)])
def test_finished_training_is_not_run_again_for_a_later_stage(bench, ending, status):
    job = shell(bench, "{train} && {evaluate}", train=TRAIN, evaluate=ending)
    assert bench.run(job, "--stall-after", "1s", stall__startup="3s") == status and bench.report()["attempts"] == 1


@pytest.mark.parametrize(("then", "status"), [(";", 1), (" ||", 0)])
def test_a_later_stage_that_is_killed_is_a_failure_unless_the_shell_handles_that(bench, then, status):
    job = shell(
        bench, f"{{train}}; {{evaluate}}{then} true", train=TRAIN, evaluate="import os\nos.kill(os.getpid(), 9)"
    )
    assert bench.run(job, **QUICK) == status and bench.report()["attempts"] == 1


def test_a_failure_that_the_shell_went_past_keeps_its_cause(bench):
    first = TRAIN + "raise RuntimeError('CUDA error: unspecified launch failure')"
    job = shell(bench, "{first}; {second}", first=first, second=TRAIN)
    assert bench.run(job, restart__max=0) != 0 and story(bench)[1] == [("gpu-fault", "stop")]


def test_a_failure_is_found_though_both_scripts_ran_while_stallwatch_was_held_up(bench):
    code = "touch began; while [ ! -e go ]; do sleep 0.02; done; {first}; {second}; touch over"
    supervisor = bench.start(shell(bench, code, first=f"{TRAIN}1 / 0", second=TRAIN), restart__max=0)
    bench.wait_for_text("began")
    supervisor.send_signal(signal.SIGSTOP)
    bench.touch("go")
    bench.wait_for_text("over")
    supervisor.send_signal(signal.SIGCONT)
    assert supervisor.wait(300) == 1 and "ZeroDivisionError" in bench.report()["incidents"][0]["summary"]


def test_a_segfault_has_its_signal_and_its_line(bench):
    job = bench.script("import ctypes\nsteps(1, 20)\nctypes.string_at(0)")
    assert bench.run(job, restart__max=0) == 139
    (incident,) = bench.report()["incidents"]
    assert "SIGSEGV" in incident["summary"]
    assert incident["culprits"][0]["line"] == line_of(bench.folder / "train.py", "string_at")


@pytest.mark.parametrize(("last", "status", "action"), [(0, 124, "stop"), (25, 0, "notify")])
def test_a_restarted_job_that_ends_short_of_its_total_is_reported(bench, last, status, action):
    job = bench.script(f"for n in range({last} if ATTEMPT else 20): print(f'step {{n + 1}}/40 loss 0.5')\n1 / ATTEMPT")
    assert bench.run(job, **QUICK) == status
    assert story(bench)[1] == [("user-error", "restart"), ("ended-early", action)]
    assert f"at step {last or 20} of 40" in bench.report()["incidents"][1]["summary"]


def test_training_is_not_run_again_for_an_upload_after_its_final_save(bench):
    job = bench.script(
        """
        for n in range(1, 21):
            print(f"step {n}/20 loss 0.5"), time.sleep(0.05)
        os.mkdir("run"), Path("run/final_model.pt").write_bytes(b"1")
        raise ConnectionError("the hub does not answer")
        """
    )
    assert bench.run(job) == 1 and story(bench) == ("failed", [("network", "stop")])


def test_a_failed_upload_is_tried_again_from_a_checkpoint_of_the_last_step(bench):
    job = bench.script(
        """
        import pickle
        if not os.environ.get("STALLWATCH_CHECKPOINT"):
            for n in range(1, 21):
                print(f"step {n}/20 loss 0.5")
            os.mkdir("run"), Path("run/step_20.pt").write_bytes(pickle.dumps({"model": 1, "optimizer": 1}))
            raise ConnectionError("the hub does not answer")
        """
    )
    assert bench.run(job, **QUICK) == 0 and story(bench) == ("succeeded", [("network", "restart")])


@pytest.mark.parametrize(
    "lingers", [False, pytest.param(True, marks=pytest.mark.long)], ids=["exits", "hangs at its exit"]
)
def test_a_job_that_kept_only_its_weights_is_not_trained_again_for_its_upload(bench, lingers):
    job = bench.script(
        f"""
        import pickle, threading
        for n in range(1, 21):
            print(f"step {{n}}/20 loss 0.5")
        while '"step":20' not in Path("state/live.json").read_text().replace(" ", ""):
            time.sleep(0.05)
        os.mkdir("run"), Path("run/config.json").write_text("{{}}")
        Path("run/model.pt").write_bytes(pickle.dumps({{"fc.weight": 1}}))
        if {lingers}:
            threading.Thread(target=threading.Event().wait).start()
        raise ConnectionError("the hub does not answer")
        """
    )
    assert bench.run(job, "--stall-after", "12s" if lingers else "100s", **QUICK) == (124 if lingers else 1)
    assert bench.report()["attempts"] == 1 and "training was done" in bench.report()["summary"]


def test_a_restart_that_would_repeat_a_finished_training_is_refused(bench):
    job = shell(bench, "{first}; {second}", first=TRAIN, second=f"{TRAIN}{TRAIN}1 / 0")
    assert bench.run(job) == 1 and "might also run first.py again" in bench.report()["summary"]
