"""Five hangs that people have reported in public, each as a real job that fails every time."""

import shlex
from pathlib import Path

import pytest

from tests.harness import line_of
from tests.support import JOBS, deepspeed, torchrun, with_private_shm

pytestmark = pytest.mark.torch

SOON = {"stall__after": "3s", "restart__grace": "2s"}


def supervised(bench, launcher, script, **settings):
    """The report on a job that stallwatch gives up on."""
    assert bench.run(launcher(JOBS / script, bench.folder / "run"), **SOON, **settings) == 124
    report = bench.report()
    assert report["outcome"] == "gave-up"
    return report


def advice(bench):
    """What the user reads last at the terminal."""
    last = bench.read("err").rpartition("stallwatch: Stall")[2]
    return " ".join(line.partition("advice:")[2].strip() for line in last.splitlines() if "advice:" in line)


def decisions(report):
    return [(incident["cause"], incident["step"], incident["action"]) for incident in report["incidents"]]


def blamed(incident):
    return [(culprit["rank"], Path(culprit["file"]).name, culprit["line"]) for culprit in incident["culprits"]]


def test_a_bar_at_0_of_6_then_0_of_12(bench):
    report = supervised(bench, torchrun, "report_batch_size_retry.py")
    assert report["attempts"] == 2
    assert decisions(report) == [("rank-divergence", 0, "restart"), ("rank-divergence", 0, "stop")]
    assert "doubled from 6 to 12" in advice(bench) and "turn auto_find_batch_size off" in advice(bench)
    # The last words before the bar are of an extension, but its cache is not at fault.
    assert "cache" not in advice(bench) and bench.journal()["remedies"] == {}
    assert [incident["cleaned"] for incident in report["incidents"]] == [[], []]


def test_trainer_stops_at_the_end_of_its_first_epoch(bench):
    report = supervised(bench, torchrun, "report_epoch_end.py")
    assert report["attempts"] == 2
    assert decisions(report) == [("rank-divergence", 7, "restart"), ("rank-divergence", 7, "stop")]
    first = report["incidents"][0]
    zero, one = first["summary"].split(", and ")
    assert "rank 0 waits in all_gather" in zero and "during an evaluation" in zero
    assert "rank 1 waits in all_reduce" in one and "under training_step" in one
    line = line_of(JOBS / "report_epoch_end.py", ".train()")
    assert blamed(first) == [(0, "report_epoch_end.py", line), (1, "report_epoch_end.py", line)]
    assert "more for rank 1" in advice(bench) and "recur" in advice(bench)
    assert "same number of batches" in advice(bench) and "deterministic" in bench.read("err")


def after_a_killed_run(bench, *commands):
    """Runs them in the /dev/shm that the killed run has left, and gives the last one's exit status."""
    killed = torchrun(JOBS / "report_streaming_idle.py", bench.folder, "--killed")
    return bench.spawn(with_private_shm(["sh", "-c", "; ".join(map(shlex.join, (killed, *commands)))])).wait(400)


def test_a_job_idles_after_starting_training(bench):
    def command(**settings):
        return bench.command(torchrun(JOBS / "report_streaming_idle.py", bench.folder), **SOON, **settings)

    # First with cleanup off, to show that the job does hang, and what is said of that.
    uncleaned = command(cleanup__shm="false", restart__max=0, stall__startup="8s")
    assert after_a_killed_run(bench, uncleaned, command()) == 0
    hung, _, cured = bench.read("err").partition("stallwatch: Gave up")
    assert "(stale-shm)" in hung and "stallwatch clean" in advice(bench)
    assert "Removed what a dead job left behind: /dev/shm/000000_" in cured
    report = bench.report()
    assert (report["outcome"], report["attempts"], report["incidents"]) == ("succeeded", 1, [])
    assert bench.read("out").count("[batch=10/10]") == 1


def test_the_log_ends_at_the_first_checkpoint(bench):
    report = supervised(bench, deepspeed, "report_first_save.py", restart__max=0, checkpoints__rescue="false")
    assert (report["attempts"], decisions(report)) == (1, [("rank-divergence", 9, "stop")])
    (incident,) = report["incidents"]
    assert incident["summary"].startswith("Only rank 0 entered the save")
    assert blamed(incident)[0] == (0, "report_first_save.py", line_of(JOBS / "report_first_save.py", "all_reduce"))
    assert "Under ZeRO-3, setting stage3_gather_16bit_weights_on_model_save to true" in advice(bench)
    weights = bench.folder / "run" / "checkpoint-9" / "global_step9"
    assert f"The step-9 weights of the unfinished save are complete and usable: {weights}." in advice(bench)
    assert len(list(weights.glob("*_states.pt"))) == 4


def test_a_pipeline_stops_in_load_micro_batch(bench):
    report = supervised(bench, deepspeed, "report_pipeline.py")
    assert report["attempts"] == 2
    assert decisions(report) == [("input-stall", 12, "restart"), ("input-stall", 12, "stop")]
    line = line_of(JOBS / "report_pipeline.py", "prepared.get()")
    assert blamed(report["incidents"][0]) == [(0, "report_pipeline.py", line)]
    assert "Stage 1 (rank 1) waits for stage 0 (rank 0), which is in LoadMicroBatch." in advice(bench)
    assert "No checkpoint to resume from was found." in advice(bench)
