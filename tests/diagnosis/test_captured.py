"""The true output of real frameworks that were broken on purpose; see tests/corpus/capture."""

import json
from pathlib import Path

import msgspec
import pytest

from stallwatch.diagnosis.logs import explain_log
from stallwatch.model.snapshot import RaisedException, RankExit
from tests.diagnosis.snapshots import advice, diagnosed
from tests.progress.logs import read

LINES = (Path(__file__).parents[1] / "corpus" / "captured.jsonl").read_bytes().splitlines()
CAPTURED = {sample["name"]: sample for sample in map(json.loads, LINES)}


@pytest.mark.parametrize("name", CAPTURED)
def test_the_output_gives_the_cause_and_the_step(name):
    sample = CAPTURED[name]
    reading = read(sample["text"])
    assert getattr(explain_log(sample["text"]), "cause", None) == sample["cause"]
    assert (reading.step, reading.total) == (sample["step"], sample["total"])


@pytest.mark.parametrize("logged", [True, False])
@pytest.mark.parametrize("name", [name for name, sample in CAPTURED.items() if "failure" in sample])
def test_the_hook_gives_the_cause_and_the_jobs_own_line_with_or_without_the_log(name, logged):
    sample = CAPTURED[name]
    gone = RankExit(5, 0, "error", failure=msgspec.convert(sample["failure"], RaisedException))
    found = diagnosed(exit_status=1, departures=[gone], log=sample["text"] * logged)
    assert found.cause == sample["cause"]
    assert "at train.py:" in found.summary


@pytest.mark.parametrize(
    ("name", "said", "not_said"),
    [
        ("shapes", "Mend the error at that line", "rank"),
        ("huge_tensor", "more RAM", "SIGKILL"),
        ("other_architecture", "while it loaded a checkpoint", "Mend"),
        ("ragged_batch", "read its data", "rank"),
        ("wrong_weights_url", "credentials", "Mend"),
        ("reset_by_server", "restart", "memory"),
        ("one_rank_killed", "says if it was for memory", "host ran out"),
        ("one_rank_aborts", "Native code crashed", "Connection closed"),
        ("one_rank_segfaults", "Native code crashed", "Connection closed"),
    ],
)
def test_what_is_said_is_true_of_this_failure(name, said, not_said):
    found = explain_log(CAPTURED[name]["text"])
    assert said in advice(found) and not_said not in f"{found.summary} {advice(found)}"
