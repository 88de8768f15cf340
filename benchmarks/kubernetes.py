"""A job of 256 pods restarts, against the tests' real API server: `python -m benchmarks.kubernetes`, as root.

The judge is a real pod, with the real wrapper and sidecar. The other pods exist in the API but are never scheduled;
members.py stands in for them.
"""

import json
import subprocess
import sys
import time

import psutil

from benchmarks.figures import peak_of, show, spread
from tests.kubernetes.lab import HERE, PROJECT, Lab, until
from tests.kubernetes.training import Training

SIZE, RESTARTS = 256, 3


def requests(lab: Lab) -> int:
    return (lab.run / "log/audit.log").read_text().count("\n")


def last_start(job: Training, attempt: int) -> float:
    def all_started() -> list[dict] | None:
        starts = [each for name in (0, "others") for each in job.notes("starts", name) if each["attempt"] == attempt]
        return starts if len(starts) == SIZE else None

    starts = until(all_started, f"attempt {attempt} in every pod", every=0.5)
    assert len({each["resume"] for each in starts}) == 1
    return max(each["time"] for each in starts)


def process_in(lab: Lab, *words: str) -> int:
    cluster = psutil.Process(int((lab.run / "pid").read_text().split()[0]))
    return next(each.pid for each in cluster.children(recursive=True) if tuple(each.cmdline()[3:5]) == words)


def measure(lab: Lab, job: Training) -> None:
    last_start(job, 0)
    show(f"requests until all {SIZE} had started", requests(lab))
    job.advances(25)
    before = requests(lab)
    time.sleep(60)
    show("requests in a minute of training", requests(lab) - before)
    times, counts = [], []
    for attempt in range(RESTARTS):
        before = requests(lab)
        job.steer(f"hang-{attempt}", "0 0")
        started = last_start(job, attempt + 1)
        job.advances(25)
        counts.append(requests(lab) - before)
        times.append(started - job.incidents()[attempt]["time"])
    show("verdict to the last pod's start", spread(times, "s"))
    show("requests for a restart", spread(counts, "", 0))
    show("the judge's sidecar", f"{peak_of(process_in(lab, 'stallwatch', 'sidecar')):.0f} MiB at its peak")
    show("the judge's wrapper", f"{peak_of(process_in(lab, 'stallwatch', 'run')):.0f} MiB at its peak")


def main(lab: Lab) -> None:
    lab.add_namespace("training")
    resume = {"checkpoints": {"resume_args": ["--resume", "{checkpoint}"]}}
    lab.deploy("install", {"namespaces": ["training"], "policy": resume})
    job = Training(lab, "large")
    job.policy["stall"] = {"after": "10s"}
    job.metadata["annotations"] |= {"stallwatch/group": "large", "stallwatch/size": str(SIZE)}
    lab.apply(job.pod(0))
    until(lambda: job.get("stallwatchruns")["items"], "the judge", every=1)
    job.spec["schedulerName"] = "none"
    lab.apply(*(job.pod(rank) for rank in range(1, SIZE)))
    others = {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in job.pods()}
    del others["large-0"]
    job.steer("pods.json", json.dumps(others))
    job.steer("token", job.kubectl("create", "token", "default").stdout)
    members = [sys.executable, "-m", "benchmarks.members", job.folder, lab.run / "ca.crt"]
    command = ["bash", HERE / "lab.sh", "exec", *members]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=lab.environment, cwd=PROJECT):
        try:
            measure(lab, job)
        except AssertionError:
            print(job.kubectl("logs", "large-0", "--all-containers", "--tail=30").stdout)
            raise


if __name__ == "__main__":
    with Lab() as cluster:
        main(cluster)
