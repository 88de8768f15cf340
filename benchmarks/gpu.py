"""stallwatch on a real GPU: an NCCL hang, silent healthy work, and the cost in step time. It takes about 10 minutes.

Usage: python benchmarks/gpu.py FOLDER. The NCCL hang's capture is left in FOLDER as nccl-case.json.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = Path(__file__).parents[1] / "tests" / "jobs"
STALLWATCH = [sys.executable, "-m", "stallwatch"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
HANG = [*TORCHRUN, str(JOBS / "nccl_input_stall.py")]


def supervised(job: list[str], *options: str) -> tuple[dict, Path, str]:
    folder = Path(tempfile.mkdtemp())
    command = ["timeout", "200", *STALLWATCH, "run", "--state-dir", str(folder), *options, "--", *job]
    done = subprocess.run(
        command, env=os.environ | {"HANG_MARKER": str(folder / "hung")}, capture_output=True, text=True
    )
    print(*(line for line in done.stderr.splitlines() if line.startswith("stallwatch:")), sep="\n")
    return json.loads((folder / "run.json").read_text()), folder, done.stdout


def hang(out: Path) -> None:
    run, folder, _ = supervised(HANG, "--set", "restart.max=0")
    for incident in run["incidents"]:
        shutil.copy(folder / incident["capture"] / "case.json", out / "nccl-case.json")
        print(f"defaults: verdict {incident['time'] - (folder / 'hung').stat().st_mtime:.1f} s after the hang")
    run, _, _ = supervised(HANG, "--stall-after", "10s")
    for incident, attempt in zip(run["incidents"], run["attempts"][1:], strict=False):
        print(f"restart: {attempt['started'] - incident['time']:.1f} s after the verdict")
    run, _, _ = supervised(HANG, "--stall-after", "10s", "--set", "restart.max=0", "--set", "hook=false")
    print("without the hook:", [(each["cause"], each["quiet_seconds"]) for each in run["incidents"]])


def inspect() -> None:
    marker = Path(tempfile.mkdtemp(), "hung")
    job = subprocess.Popen(HANG, env=os.environ | {"HANG_MARKER": str(marker)}, stdout=subprocess.DEVNULL)
    while not marker.exists() and job.poll() is None:
        time.sleep(0.1)
    time.sleep(2)
    subprocess.run([*STALLWATCH, "inspect", str(job.pid)])
    job.terminate()
    job.wait()


def silence() -> None:
    for kind in ("matmul", "compute", "graph", "tiny"):
        run, _, _ = supervised([sys.executable, str(JOBS / "gpu_silent.py"), kind, "20"], "--stall-after", "1s")
        print(f"silent {kind} for 20 deadlines: {run['outcome']}, {run['incident_count']} incidents")


def step_time() -> None:
    job = [sys.executable, str(JOBS / "gpu_step_time.py")]
    for _ in range(2):
        outputs = subprocess.run(job, capture_output=True, text=True).stdout, supervised(job)[2]
        print("step in ms, bare and supervised:", [re.findall(r"mean step: (\S+)", each) for each in outputs])


if __name__ == "__main__":
    hang(Path(sys.argv[1]))
    inspect()
    silence()
    step_time()
