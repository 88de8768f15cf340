"""Runs the jobs of tests/jobs/nccl_cases.py under stallwatch on one real GPU, and prints whom each blames.

Usage: python benchmarks/gpu_cases.py FOLDER [CASE...]. FOLDER/CASE keeps the log, the state and every sample.
The jobs start together and then take turns on the card, which needs 16 cores and about three minutes.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

JOB = Path(__file__).resolve().parents[1] / "tests/jobs/nccl_cases.py"
CASES = (
    *("trainer", "eval-on-rank-0", "lightning", "deepspeed-2", "endless-kernel", "endless-kernel-timed"),
    *("skipped-collective", "swallowed-oom", "copy", "full-queue", "cpu-work-on-rank-0", "deepspeed-3", "straggler"),
)
WARM_UP_SECONDS, START_SECONDS, TURN_SECONDS, STRAGGLER_SECONDS = 45, 240, 13, 45
# stallwatch itself, writing down each sample that its judge is given.
RECORDING = """
import msgspec
from stallwatch.cli.main import main
from stallwatch.probes.prober import Prober
def sample(prober, take=Prober.sample):
    with open("samples.jsonl", "ab") as file:
        file.write(msgspec.json.encode(snapshot := take(prober)) + b"\\n")
    return snapshot
Prober.sample = sample
main()
"""


def start(folder: Path, port: int) -> subprocess.Popen:
    folder.mkdir(parents=True)
    settings = ["--state-dir=state", "--stall-after=4s", "--set=restart.max=0", "--set=restart.grace=0.2"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-c", RECORDING, "run", *settings, "--", *launcher, f"--master-port={port}"]
    timing = {"TORCH_NCCL_ENABLE_TIMING": "1"} if folder.name.endswith("-timed") else {}
    with open(folder / "log", "wb") as log:
        options = {"cwd": folder, "env": os.environ | timing, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        return subprocess.Popen([*command, JOB, folder.name], start_new_session=True, **options)


def end(run: subprocess.Popen) -> None:
    if run.poll() is None:
        for process in [*psutil.Process(run.pid).children(recursive=True), run]:
            with contextlib.suppress(psutil.Error):
                process.kill()
    run.wait()


def take_turn(folder: Path, run: subprocess.Popen) -> None:
    with open("/tmp/card", "w") as card:
        fcntl.flock(card, fcntl.LOCK_EX)
        (folder / "go").touch()
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.wait(STRAGGLER_SECONDS if folder.name == "straggler" else TURN_SECONDS)
        status = run.poll()
        end(run)
    record = folder / "state/run.json"
    incidents = json.loads(record.read_text()).get("incidents", []) if record.exists() else []
    print(f"{folder.name}: status {status}, {len(incidents)} incidents", flush=True)
    for each in incidents:
        ranks = [culprit.get("rank") for culprit in each.get("culprits", [])]
        after = each["time"] - (folder / "event").stat().st_mtime if (folder / "event").exists() else float("nan")
        print(f"  after {after:.1f} s, {each['cause']}, blames {ranks}: {each['summary']}", flush=True)


def main(out: Path, cases: list[str]) -> None:
    runs = {out / case: start(out / case, 29700 + index) for index, case in enumerate(cases)}
    began = time.monotonic()
    try:
        while runs and time.monotonic() - began < START_SECONDS + TURN_SECONDS * len(cases):
            ready = [each for each, run in runs.items() if run.poll() is not None or len([*each.glob("ready*")]) == 2]
            # A job that warms up is a busy neighbour to the one whose turn it is.
            if len(ready) == len(runs) or (ready and time.monotonic() - began > WARM_UP_SECONDS):
                take_turn(ready[0], runs[ready[0]])
                del runs[ready[0]]
            time.sleep(0.05)
    finally:
        for folder, run in runs.items():
            print(f"{folder.name}: did not get ready")
            end(run)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(CASES))
