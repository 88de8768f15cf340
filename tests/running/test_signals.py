"""Signals from outside reach the job once, leave it time to save, and never cause a restart."""

import os
import signal

import pytest

from tests.harness import is_alive
from tests.support import deepspeed, torchrun

SAVER = """
rank, heard = os.environ.get("RANK", "0"), []
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, lambda number, _: heard.append(number))
for number in (signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: note(f"user{rank}-{number}"))
note(f"pid{rank}")
while not heard:
    time.sleep(0.02)
time.sleep(1.5)  # longer than restart.grace
note(f"saved{rank}", len(heard))
sys.exit(5)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.slow
def test_the_job_hears_once_and_has_time_to_save(bench, number, send):
    run = bench.start(bench.script(SAVER), restart__grace="0.1s")
    bench.pid("pid0")
    send(run.pid, number)
    assert run.wait(60) == 5
    assert bench.read("saved0") == "1"
    assert (bench.report()["outcome"], bench.report()["attempts"]) == ("interrupted", 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_job_behind_a_shell_script_hears_too(bench, number):
    run = bench.start(["sh", "-c", " ".join(bench.script(SAVER)) + "; exit $?"], restart__grace="0.1s")
    bench.pid("pid0")
    run.send_signal(number)
    run.wait(60)
    assert bench.read("saved0") == "1"
    bench.assert_nothing_left()


def test_a_job_that_ignores_the_signal_is_killed_at_the_shutdown_limit(bench):
    job = bench.script("signal.signal(signal.SIGTERM, signal.SIG_IGN); note('pid'); hang()")
    run = bench.start(job, restart__shutdown="0.5s")
    pid = bench.pid("pid")
    run.terminate()
    assert run.wait(60) == 128 + signal.SIGKILL and not is_alive(pid)


def test_a_signal_sent_to_the_job_itself_causes_no_restart(bench):
    run = bench.start(bench.script("steps(1, 5); note('pid'); hang()"))
    os.kill(bench.pid("pid"), signal.SIGTERM)
    assert run.wait(60) == 143
    assert (bench.report()["outcome"], bench.report()["attempts"]) == ("interrupted", 1)


def test_a_signal_during_the_back_off_starts_nothing(bench):
    run = bench.start(bench.script("steps(1, 5); sys.exit(1)"), restart__backoff="4m")
    bench.wait_for_text("err", "action:")
    run.terminate()
    assert run.wait(60) == 143 and bench.report()["attempts"] == 1


@pytest.mark.slow
def test_a_scripts_own_kill_0_is_no_request_to_end(bench):
    job = " ".join(bench.script("steps(1, 5); ATTEMPT or hang()"))
    trap = 'trap \'trap "" TERM; kill 0\' EXIT; trap "exit 1" TERM'
    assert bench.run(["bash", "-c", f"{trap}; {job}"], "--stall-after", "2s") == 0
    assert (bench.report()["outcome"], bench.report()["attempts"]) == ("succeeded", 2)


@pytest.mark.torch
@pytest.mark.parametrize("launch", [torchrun, deepspeed])
def test_signals_reach_every_rank_under_a_launcher(bench, launch):
    run = bench.start(launch(bench.script(SAVER)[1]), restart__grace="0.1s")
    bench.pid("pid0"), bench.pid("pid1")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        run.send_signal(number)
        bench.wait_for_text(f"user0-{number}"), bench.wait_for_text(f"user1-{number}")
    run.terminate()
    run.wait(120)
    assert bench.read("saved0") and bench.read("saved1")
    assert (bench.report()["outcome"], bench.report()["attempts"]) == ("interrupted", 1)
    bench.assert_nothing_left()
