"""A deterministic two-rank job that misbehaves to order. Each step's state is a hash of all the steps before it.

It resumes from the newest folder that it finds, as Trainer does, and writes down whatever must never happen to it.
"""

import fcntl
import hashlib
import json
import mmap
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from tests.checkpoints.builders import trainer, write

SAVE_EVERY = 8
SEGMENTS = 150  # enough for a kill to land in the middle of their removal
HEALTHY_SECONDS = 5


def share(state, step, rank):
    return hashlib.sha256(f"{state} {step} {rank}".encode()).hexdigest()


def state_at(last):
    state = ""
    for step in range(1, last + 1):
        state = share(share(state, step, 0), step, share(state, step, 1))
    return state


def record(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\n")


def make_segments(count):
    maps = {}
    for number in range(count):
        path = Path(f"/dev/shm/torch_{os.getpid()}_123456_{number}")
        path.write_bytes(bytes(64))
        with path.open("r+b") as file:
            maps[path] = mmap.mmap(file.fileno(), 0)
    return maps


def take_build_lock(name):
    lock = Path(os.environ["TORCH_EXTENSIONS_DIR"], name, "lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            return lock, os.open(lock, os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            time.sleep(0.1)


def carry_out(order):
    if order == "sleep":
        threading.Event().wait()
    elif order == "starve":
        queue.Queue().get()
    elif order == "chatter":
        while True:
            print("the server is busy; trying again")
            time.sleep(0.3)
    elif order == "build":
        take_build_lock("op")
        threading.Event().wait()
    elif order == "raise":
        raise ConnectionResetError("Connection reset by peer")
    until = time.monotonic() + HEALTHY_SECONDS
    with tempfile.TemporaryFile(dir=".", buffering=0) as file:
        while order in ("compute", "write") and time.monotonic() < until:
            if order == "write":
                file.write(bytes(50_000))
                time.sleep(0.05)


def take_order(name):
    if not os.path.exists(name):
        return None
    order = Path(name).read_text()
    os.unlink(name)
    return order


def save(step, state):
    with tempfile.TemporaryDirectory(dir="scratch") as scratch:
        files = {file.name: file.read_bytes() for file in trainer(Path(scratch), step).iterdir()}
    del files["trainer_state.json"]
    files["trainer_state.json"] = json.dumps({"global_step": step, "state": state}).encode()
    cut = take_order("order-save")
    for number, (name, content) in enumerate(files.items()):
        write(f"run/checkpoint-{step}", {name: content[: len(content) // 2]})
        if cut and int(cut) % len(files) == number:
            record("tearing", step)
            threading.Event().wait()
        write(f"run/checkpoint-{step}", {name: content})
    record("saved", step)


def resume():
    step = max((int(each.name.split("-")[1]) for each in Path("run").glob("checkpoint-*")), default=0)
    if step and os.environ.get("STALLWATCH_CHECKPOINT") != os.path.abspath(f"run/checkpoint-{step}"):
        record("violations", f"the newest folder is {step}, but I was given {os.environ.get('STALLWATCH_CHECKPOINT')}")
    return step, json.loads(Path(f"run/checkpoint-{step}/trainer_state.json").read_text())["state"] if step else ""


def train(rank, peer):
    try:
        fcntl.flock(os.open(f"rank-{rank}.running", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        record("violations", f"two copies of rank {rank} ran at once")
    segments = make_segments(SEGMENTS)
    record(f"pids-{rank}", os.getpid())
    if rank == 0:
        lock, descriptor = take_build_lock("op")
        os.close(descriptor)
        lock.unlink()
        peer.send(start := resume())
    step, state = peer.recv() if rank else start
    finished = False
    while not finished:
        step += 1
        if order := take_order(f"order-{rank}"):
            carry_out(order)
        time.sleep(0.04)
        peer.send(mine := (share(state, step, rank), os.path.exists("finish")))
        first, second = (peer.recv(), mine) if rank else (mine, peer.recv())
        state, finished = share(first[0], step, second[0]), first[1]
        if rank == 0:
            print(f"step {step} loss 0.5")
            if step % SAVE_EVERY == 0:
                save(step, state)
    for path in segments:
        path.unlink()
    record("final", f"{step} {state}")


def launch():
    record("pids-launcher", os.getpid())
    ranks = []
    for rank, end in enumerate(socket.socketpair()):
        environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "PEER": str(end.fileno())}
        with end:
            command = [sys.executable, *sys.argv]
            ranks.append(subprocess.Popen(command, env=environment, pass_fds=[end.fileno()], start_new_session=True))
    return int(any([rank.wait() for rank in ranks]))  # noqa: C419 - it waits for both


def neighbour():
    """Somebody else's job: a build under way, and segments that are mapped or queued."""
    lock, _ = take_build_lock("other")
    segments = make_segments(3)
    segments[next(iter(segments))].close()
    record("pids-neighbour", os.getpid())
    sys.stdin.read()
    for path in (lock, *segments):
        path.unlink()  # fails if it was taken away


if __name__ == "__main__":
    if sys.argv[1] == "neighbour":
        neighbour()
    elif "PEER" in os.environ:
        train(int(os.environ["RANK"]), Connection(int(os.environ["PEER"])))
    else:
        sys.exit(launch())
