"""`stallwatch inspect --job`."""

import json

from tests.slurm.batch import RANKS, Batch, line_of_the_hang
from tests.slurm.lab import ON_THE_CLUSTER

pytestmark = ON_THE_CLUSTER

LAB = {"conf": "MessageTimeout=5"}  # after which srun gives up on a node


def inspect(job):
    return json.loads(job.run("stallwatch", "inspect", "--job", job.id, "--seconds", 2, "--json").stdout)


def places(found):
    return [(each["host"], each["rank"], each["line"]) for each in found["culprits"]]


def test_a_job_is_diagnosed_across_its_nodes_and_left_as_it_was(lab):
    job = Batch(lab, f"srun {RANKS}", "--exclusive")
    job.wait_for_steps()
    assert inspect(job)["state"] == "advancing"
    job.touch("out/hang")
    job.wait_for(lambda: job.text("out/fault"), "the hang")
    found = inspect(job)
    assert (found["cause"], places(found)) == ("input-stall", [("n2", 1, line_of_the_hang("ranks.py"))])
    assert (job.field("State"), job.text("out/signals-0")) == ("RUNNING", "")

    with lab.frozen("n2"):
        found = inspect(job)
    assert (found["cause"], [each["host"] for each in found["culprits"]]) == ("dead-rank", ["n2"]), found
    assert "n2 does not answer" in found["summary"]


def test_a_wrapper_is_not_taken_for_a_rank(lab):
    job = Batch(lab, f"stallwatch run -- srun {RANKS} --fault hang")
    job.wait_for(lambda: job.text("out/fault"), "the hang")
    found = inspect(job)
    assert places(found) == [("n2", 1, line_of_the_hang("ranks.py"))]
    assert sorted(group["ranks"] for group in found["groups"]) == [[0], [1]]


def test_a_job_that_cannot_be_inspected_gets_the_reason(lab):
    job = Batch(lab, "true", "--hold")
    for user, given, reason in (
        ("alice", job.id, "is not running: it is pending"),
        ("bob", job.id, "belongs to another user"),
        ("alice", "999999", "Invalid job id"),
        ("alice", "--all", "takes a Slurm job's id"),
    ):
        done = lab.run("stallwatch", "inspect", f"--job={given}", user=user, check=False)
        assert (done.returncode, reason in done.stderr) == (125, True), done.stderr
