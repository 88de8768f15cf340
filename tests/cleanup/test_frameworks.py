import json
import os
import sys
import threading
from pathlib import Path

import pytest

from stallwatch.cleanup.segments import kind_of
from tests.cleanup.box import NEW_PIDS, kept, plant
from tests.support import JOBS, torchrun, wait_for

pytestmark = pytest.mark.torch

NEIGHBOUR = Path(__file__).with_name("neighbour.py")


def until_line(process, wanted):
    assert any(wanted in line for line in process.stdout), f"it ended before it printed {wanted!r}"


def test_a_neighbour_finishes_unharmed_while_cleanup_runs_in_a_loop(box):
    os.mkfifo(box.home / "gate")
    results, finished = [], threading.Event()

    def clean_in_a_loop():
        while not finished.is_set():
            plant(box.shm / "nccl-dEad00")  # shows that each pass does remove things
            within = NEW_PIDS if len(results) % 2 else ()
            results.append(box.sweep(within=within, prune_after=3600))

    def reasons_after_a_pass_of_each_sort():
        start = len(results) + 1
        wait_for(lambda: len(results) >= start + 2, "two passes")
        return [kept(result) for result in results[start : start + 2]]

    cleaner = threading.Thread(target=clean_in_a_loop)
    cleaner.start()
    try:
        neighbour = box.start(sys.executable, NEIGHBOUR)
        until_line(neighbour, "loading")
        for reasons in reasons_after_a_pass_of_each_sort():
            assert {"streaming", "torch"} <= set(map(kind_of, reasons))
        print(file=neighbour.stdin, flush=True)
        until_line(neighbour, "queued")
        assert "queued batch" in json.dumps(reasons_after_a_pass_of_each_sort())
        print(file=neighbour.stdin, flush=True)
        with open(box.home / "gate", "w"):
            assert all("lock" in reasons for reasons in reasons_after_a_pass_of_each_sort())
        until_line(neighbour, "finished")
        assert neighbour.wait() == 0
    finally:
        finished.set()
        cleaner.join()
    assert {tuple(result["removed"]) for result in results} == {("/dev/shm/nccl-dEad00",)}


def test_all_that_a_killed_loader_leaves_is_removed(box):
    job = box.start(sys.executable, NEIGHBOUR)
    until_line(job, "loading")
    box.kill(job)
    box.kill_orphans()  # the first epoch's torch_shm_manager has left the tree, and would tidy up
    assert set(map(kind_of, box.segments())) == {"streaming", "torch"}
    box.sweep()
    assert box.segments() == []


def test_a_streaming_job_that_killed_itself_finishes_after_a_sweep(box):
    job = (JOBS / "streaming_stale_shm.py", "out")
    assert box.run(*torchrun(*job), timeout=240).returncode != 0
    assert "/dev/shm/000000_locals" in box.sweep()["removed"]
    second = box.run(*torchrun(*job), timeout=240)
    assert second.stdout.count("finished") == 2, second.stderr


def test_a_job_that_waits_on_a_killed_builds_lock_finishes_after_a_sweep(box):
    command = (sys.executable, JOBS / "stale_build_lock.py", "out")
    lock = box.cache / "tiny_op" / "lock"
    job = box.start(*command)
    until_line(job, "loading extension")
    wait_for(lambda: box.owner(lock) == "dead", "the orphaned compiler to end")
    box.kill(job)
    assert box.sweep()["removed"] == [str(lock)]
    assert "finished" in box.run(*command, timeout=240).stdout
    assert box.sweep(failed_builds=["tiny_op"])["removed"] == [str(lock.parent)]
