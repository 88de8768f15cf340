"""A headline or a piece of advice claims only what the error shows."""

import pytest

from stallwatch.diagnosis.advice import advice_for, headline_for
from stallwatch.diagnosis.clues import Clue
from stallwatch.diagnosis.logs import explain_log
from stallwatch.diagnosis.signatures import Weight
from stallwatch.model.snapshot import Frame


def raised(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "/job/train.py", line 17, in <module>', "    main()", error]
    return explain_log("".join(f"{prefix}{line}\n" for line in lines))


@pytest.mark.parametrize(
    ("cause", "text", "words", "is_said"),
    [
        ("user-error", "IndexError: index 404 is out of bounds for size 401", "server refused", False),
        ("user-error", "HTTPError: 404 Client Error for url", "server refused", True),
        ("user-error", "urllib.error.HTTPError: HTTP Error 403: Forbidden", "server refused", True),
        ("user-error", "ImportError: cannot import name 'a' (due to a circular import)", "Install", False),
        ("network", "ConnectionResetError: rank 429 lost its peer", "limits the rate", False),
        ("network", "ClientResponseError: status=429", "limits the rate", True),
        ("network", "OSError: [Errno 5] Input/output error", "stopped answering", False),
        ("dead-rank", "worker of segmentation/freeze.py died", "Native code", False),
        ("dead-rank", "Segmentation fault (core dumped)", "Native code", True),
        ("dead-rank", "free(): invalid pointer", "Native code", True),
        ("torn-checkpoint", "ValueError: out/last does not exists", "in the way", False),
        ("host-oom", "run.sh: line 3: 71 Killed python train.py --model bloom --memory 4", "host ran out", False),
        ("host-oom", "Out of memory: Killed process 71 (python)", "host ran out", True),
    ],
)
def test_a_word_or_a_number_in_another_sense_gives_no_advice(cause, text, words, is_said):
    clue = Clue(cause, Weight.ROOT, text, frames=[Frame("/job/train.py", 17, "main")])
    assert (words in " ".join([headline_for(clue), *advice_for(clue)])) == is_said


@pytest.mark.parametrize("prefix", ["", "[rank0]: "])
def test_the_line_that_spawned_a_dead_process_is_not_blamed(prefix):
    error = "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"
    found = raised(error, prefix)
    assert found.summary == f"A lack of memory may have ended a process (noticed at train.py:17): {error}"
    assert not any(culprit.file for culprit in found.culprits)


def test_workers_that_are_no_longer_alive_are_no_error_of_the_code():
    found = raised("RuntimeError: Two of the background workers are no longer alive")
    assert found.cause == "dead-rank" and found.summary.startswith("A process of the job died (noticed at train.py:17")
    assert not found.culprits and "a rank or a worker" in found.advice[0]
