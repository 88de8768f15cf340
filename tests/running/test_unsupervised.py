"""`inspect` and `watch`, on jobs that were started without stallwatch."""

import json
import signal
import subprocess

import pytest

from tests.harness import is_alive, line_of
from tests.support import JOBS, STALLWATCH, torchrun, with_private_shm

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _unbuffered(bench):
    bench.environment["PYTHONUNBUFFERED"] = "1"


def inspect(bench, pid):
    result = bench.ask("inspect", pid, "--json", "--seconds", 2)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def watch(bench, pid, *command):
    options = ["--pid", pid, "--log", "job-out", "--state-dir", bench.state, "--stall-after", "2s"]
    return bench.spawn(with_private_shm([*STALLWATCH, "watch", *options, "--", *command]))


@pytest.mark.torch
def test_inspect_names_both_sides_of_a_real_hang_and_changes_nothing(bench):
    job = JOBS / "uneven_batches.py"
    launcher = bench.spawn(torchrun(job, "run"))
    bench.wait_for_text("out", "step 20/30")
    before = bench.processes()
    rank = next(each for each in before if each.pid != launcher.pid)
    found = inspect(bench, rank.pid)
    assert found["cause"] == "rank-divergence"
    assert {(each["rank"], each["line"]) for each in found["culprits"]} == {
        (0, line_of(job, "loss.backward()")),
        (1, line_of(job, "dist.barrier()")),
    }
    assert bench.processes() == before and not (bench.folder / "home").exists()


@pytest.mark.parametrize("stdout", ["file", "discarded"])
def test_inspect_says_that_a_healthy_job_is_healthy(bench, stdout):
    options = {"stdout": subprocess.DEVNULL} if stdout == "discarded" else {}
    job = bench.spawn(bench.script("note('pid'); steps_until('never')"), **options)
    bench.pid("pid")
    found = inspect(bench, job.pid)
    assert (found["cause"], found["culprits"]) == (None, []) and "healthy" in found["summary"]


def test_inspect_does_not_call_a_computation_a_hang(bench):
    job = bench.spawn(bench.script("note('pid'); sum(range(10**13))"))
    bench.pid("pid")
    assert inspect(bench, job.pid)["state"] == "undecided"


def test_inspect_of_no_process_is_a_clear_error(bench):
    gone = bench.spawn(["true"])
    gone.wait()
    result = bench.ask("inspect", gone.pid)
    assert result.returncode == 125 and f"no process {gone.pid}" in result.stderr


def test_watch_stops_a_stalled_job_and_has_no_command_to_restart_it_with(bench):
    job = bench.spawn(bench.script("steps(1, 5); hang()"), log="job-")
    bench.wait_for_text("job-out", "step 5")
    assert watch(bench, job.pid).wait(60) == 124
    assert job.wait(60) == -signal.SIGTERM
    (incident,) = bench.report()["incidents"]
    assert (incident["step"], incident["action"], incident["culprits"][0]["function"]) == (5, "stop", "hang")


def test_watch_restarts_with_the_command_that_it_was_given(bench):
    command = bench.script("steps(1, 5); ATTEMPT or hang(); print('finished')")
    job = bench.spawn(command, log="job-")
    bench.wait_for_text("job-out", "step 5")
    assert watch(bench, job.pid, *command).wait(60) == 0
    assert not is_alive(job.pid) and "finished" in bench.read("out")


def test_ending_the_watch_leaves_the_job_running_and_a_later_watch_sees_it_finish(bench):
    job = bench.spawn(bench.script("steps_until('go')"), log="job-")
    first = watch(bench, job.pid)
    bench.wait_for_text("err", "Following")
    first.terminate()
    assert first.wait(60) == 143 and job.poll() is None
    second = watch(bench, job.pid)
    bench.wait_for_text("state/run.json", '"attempt_count":2')
    bench.touch("go")
    assert second.wait(60) == 0 and bench.report()["outcome"] == "succeeded"
