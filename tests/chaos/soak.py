"""Puts a job through random faults: `python -m tests.chaos.soak [--faults 200] [--seed 1]`.

It runs in a mount namespace, with a /dev/shm and a state disk of its own. Each fault is followed through: the job must
save again, after one restart if it was broken, and after none if it was healthy.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.job import SEGMENTS, state_at
from tests.harness import Bench, is_alive
from tests.support import wait_for, with_private_shm

JOB = [sys.executable, Path(__file__).with_name("job.py")]
DEADLINE = 2
HANGS = ["sleep", "starve", "chatter", "build"]


class Soak:
    def __init__(self, bench, seed):
        self.bench, self.chance = bench, random.Random(seed)
        self.disk = bench.folder / "disk"
        for name in ("disk", "scratch"):
            (bench.folder / name).mkdir()
        mount("-t", "tmpfs", "-o", "size=16m", "tmpfs", self.disk)
        bench.state = self.disk / "state"
        bench.environment |= {
            "TORCH_EXTENSIONS_DIR": str(bench.folder / "extensions"),
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        self.neighbour = bench.spawn([*JOB, "neighbour"], "neighbour-", stdin=subprocess.PIPE)
        bench.wait_for_text("pids-neighbour", "\n")
        self.supervise()
        self.until_it_saves()

    def supervise(self):
        settings = {"stall__after": DEADLINE, "restart__max": 10_000, "restart__grace": 1, "restart__backoff": 0.1}
        settings["restart__shutdown"] = 3  # for so long a stop waits on saves, and orphaned ranks never cease to save
        self.supervisor = self.bench.spawn(self.bench.command([*JOB, "train"], "--checkpoints", "run", **settings))
        self.until(lambda: self.bench.journal().get("supervisor_pid") == self.supervisor.pid, "stallwatch to begin")

    def replace_supervisor(self, after=0.0):
        self.supervisor.kill()
        self.supervisor.wait()
        time.sleep(after)
        self.supervise()

    def numbers(self, name):
        return [int(line) for line in self.bench.read(name).split("\n")[:-1]]

    def pid(self, role):
        return self.numbers(f"pids-{role}")[-1]

    def attempts(self):
        return len(self.numbers("pids-launcher"))

    def until(self, condition, what):
        def holds():
            assert self.supervisor.poll() is None, f"stallwatch ended with {self.supervisor.returncode} before {what}"
            return condition()

        wait_for(holds, what, 90)

    def until_it_saves(self):
        saves = len(self.numbers("saved"))
        self.until(lambda: len(self.numbers("saved")) > saves, "a save")

    def until_the_journal_catches_up(self):
        self.until(lambda: self.bench.journal()["attempt_count"] >= self.attempts(), "the journal's next write")

    def order(self, what, to=None):
        path = self.bench.folder / f"order-{self.chance.randrange(2) if to is None else to}"
        path.with_suffix(".new").write_text(str(what))
        path.with_suffix(".new").rename(path)
        self.until(lambda: not path.exists(), f"the job to {what}")

    @contextlib.contextmanager
    def expecting(self, restarts):
        wanted = self.attempts() + restarts
        yield
        self.until(lambda: self.attempts() >= wanted, "a restart")
        self.until_it_saves()
        assert self.attempts() == wanted, f"{self.attempts() - wanted} restarts too many"
        owners = {int(name.split("_")[1]) for name in os.listdir("/dev/shm")}
        assert owners == {self.pid(0), self.pid(1), self.neighbour.pid}, f"/dev/shm has segments of {owners}"
        assert not self.bench.read("violations"), self.bench.read("violations")

    def finish(self):
        self.bench.touch("finish")
        assert self.supervisor.wait(90) == 0
        (final,) = set(self.bench.read("final").splitlines())
        step, state = final.split()
        assert state == state_at(int(step))
        saved = self.numbers("saved")
        assert saved == sorted(set(saved)), "a restart passed over a whole checkpoint"
        for step in saved:
            stored = json.loads(self.bench.read(f"run/checkpoint-{step}/trainer_state.json"))
            assert stored["state"] == state_at(step)
        self.neighbour.communicate(timeout=90)
        assert self.neighbour.returncode == 0, self.bench.read("neighbour-err")
        self.bench.assert_nothing_left()
        assert os.listdir("/dev/shm") == []
        assert self.bench.report()["outcome"] == "succeeded"
        assert "Internal error" not in self.bench.read("err")
        return {"restarts": self.attempts() - 1, "checkpoints": len(saved)}


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def hang(soak):
    with soak.expecting(restarts=1):
        soak.order(soak.chance.choice(HANGS))


def crash(soak):
    with soak.expecting(restarts=1):
        soak.order("raise")


def stop_rank(soak):
    with soak.expecting(restarts=1):
        os.kill(soak.pid(soak.chance.randrange(2)), signal.SIGSTOP)


def kill_rank(soak):
    with soak.expecting(restarts=1):
        os.kill(soak.pid(soak.chance.randrange(2)), signal.SIGKILL)


def kill_launcher(soak):
    with soak.expecting(restarts=1):
        os.kill(soak.pid("launcher"), signal.SIGKILL)


def stop_launcher(soak):
    """The ranks train on without it, until one of them dies."""
    with soak.expecting(restarts=0):
        os.kill(soak.pid("launcher"), signal.SIGSTOP)
        time.sleep(DEADLINE * 1.5)
    kill_rank(soak)


def stop_stallwatch(soak):
    with soak.expecting(restarts=0):
        soak.supervisor.send_signal(signal.SIGSTOP)
        time.sleep(DEADLINE * soak.chance.uniform(0.5, 2))
        soak.supervisor.send_signal(signal.SIGCONT)


def kill_stallwatch(soak):
    with soak.expecting(restarts=0):
        soak.replace_supervisor(after=soak.chance.uniform(0, 1))


def kill_stallwatch_and_job(soak):
    with soak.expecting(restarts=1):
        soak.supervisor.kill()
        for role in ("launcher", 0, 1):
            with contextlib.suppress(ProcessLookupError):
                os.kill(soak.pid(role), signal.SIGKILL)
        soak.replace_supervisor(after=soak.chance.uniform(0, 1))


def kill_stallwatch_in_a_hang(soak):
    with soak.expecting(restarts=1):
        soak.order(soak.chance.choice(HANGS))
        soak.replace_supervisor(after=soak.chance.uniform(0, 1))


def kill_stallwatch_in_the_stop(soak):
    with soak.expecting(restarts=1):
        rank = soak.pid(0)
        soak.order(soak.chance.choice(HANGS))
        soak.until(lambda: not is_alive(rank), "the kill")
        time.sleep(soak.chance.uniform(0, 0.1))
        soak.replace_supervisor()


def kill_stallwatch_in_cleanup(soak):
    with soak.expecting(restarts=1):
        attempts, until = soak.attempts(), time.monotonic() + 90
        soak.order(soak.chance.choice(HANGS))
        while len(os.listdir("/dev/shm")) > 2 * SEGMENTS and soak.attempts() == attempts and time.monotonic() < until:
            time.sleep(0.001)
        soak.replace_supervisor()


def tear_a_save(soak):
    with soak.expecting(restarts=1):
        torn = len(soak.numbers("tearing"))
        soak.order(soak.chance.randrange(100), to="save")
        soak.until(lambda: len(soak.numbers("tearing")) > torn, "the middle of a save")
        os.kill(soak.pid(soak.chance.choice([0, "launcher"])), signal.SIGKILL)


def full_state_disk(soak):
    filler = soak.disk / "filler"
    with open(filler, "wb", buffering=0) as file, contextlib.suppress(OSError):
        while file.write(bytes(4096)):
            pass
    soak.chance.choice([hang, kill_rank, tear_a_save])(soak)
    filler.unlink()
    soak.until_the_journal_catches_up()


def read_only_state_disk(soak):
    mount("--bind", "-o", "ro", soak.disk, soak.disk)
    soak.chance.choice([hang, kill_rank, tear_a_save])(soak)
    subprocess.run(["umount", "--lazy", soak.disk], check=True)
    soak.until_the_journal_catches_up()


def healthy_pause(soak):
    with soak.expecting(restarts=0):
        soak.order(soak.chance.choice(["compute", "write"]))
        soak.until_it_saves()  # one may have been under way


def suspension(soak):
    with soak.expecting(restarts=0):
        for number, seconds in ((signal.SIGSTOP, 2 * DEADLINE), (signal.SIGCONT, 0)):
            for role in ("launcher", 0, 1):
                os.kill(soak.pid(role), number)
            time.sleep(seconds)


FAULTS = [
    *(hang, hang, crash, stop_rank, kill_rank, stop_launcher, kill_launcher, tear_a_save, tear_a_save),
    *(stop_stallwatch, kill_stallwatch, kill_stallwatch_and_job, kill_stallwatch_in_a_hang),
    *(kill_stallwatch_in_the_stop, kill_stallwatch_in_cleanup, full_state_disk, read_only_state_disk),
]
HARMLESS = [healthy_pause, healthy_pause, suspension]


def plan(faults, chance):
    """Shuffled rounds, so that a short soak too meets every kind."""
    while faults:
        for event in chance.sample(FAULTS + HARMLESS, len(FAULTS + HARMLESS)):
            if faults or event in HARMLESS:
                faults -= event in FAULTS
                yield event


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        os.execvp("unshare", with_private_shm([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--inside"]))
    with tempfile.TemporaryDirectory() as folder:
        bench, met = Bench(Path(folder)), collections.Counter()
        try:
            soak = Soak(bench, arguments.seed)
            for event in plan(arguments.faults, soak.chance):
                print(met.total() + 1, event.__name__, file=sys.stderr)
                event(soak)
                met[event.__name__] += 1
            print(json.dumps(soak.finish() | met))
        finally:
            with contextlib.redirect_stdout(sys.stderr):
                bench.close()
            while os.path.ismount(bench.state.parent):
                subprocess.run(["umount", "--lazy", bench.state.parent], check=True)


if __name__ == "__main__":
    main()
