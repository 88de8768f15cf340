"""The prolog and the epilog, as slurmd runs them."""

import contextlib
import os

from tests.slurm.batch import Batch
from tests.slurm.lab import ON_THE_CLUSTER, PREFIX, SHARE

pytestmark = ON_THE_CLUSTER

LAB = {"nodes": 1, "conf": f"Prolog={SHARE}/prolog\nEpilog={SHARE}/epilog"}
SEGMENT = "python /opt/jobs/segment.py"


def segments(lab):
    return set(lab.run("ls", "/dev/shm", host="n1").stdout.split())


def hook_log(lab):
    return lab.run("cat", "/var/log/stallwatch-hooks.log", host="n1", check=False).stdout


def run_to_its_end(lab, script, **more):
    job = Batch(lab, script, "-N1", **more)
    assert job.wait_for_end() == "COMPLETED", job.log
    return job


@contextlib.contextmanager
def switch(lab, name):
    (lab.folder / "stallwatch" / name).touch()
    try:
        yield
    finally:
        (lab.folder / "stallwatch" / name).unlink()


def test_the_epilog_clears_what_is_dead_spares_a_live_neighbour_and_ignores_planted_links(lab):
    protected = lab.folder / "protected"
    (protected / "extension").mkdir(parents=True)
    for name in ("file", "extension/lock"):
        (protected / name).touch(0o755)
    lab.run(*SEGMENT.split(), "000003_locals", host="n1", user="bob")
    neighbour = Batch(lab, f"{SEGMENT} 000001_locals finish", "-N1")
    neighbour.wait_for(lambda: "mapped" in neighbour.log, "the neighbour")
    cache = lab.home("alice") / ".cache/torch_extensions/py311_cpu"
    job = run_to_its_end(
        lab,
        f"""
        {SEGMENT} 000002_locals
        mkdir -p {cache}/abandoned && touch -d '2 hours ago' {cache}/abandoned/lock {cache}/abandoned
        ln -s {protected}/file /dev/shm/000004_locals
        ln -s {protected}/extension {cache}/planted
        """,
    )
    assert segments(lab) == {"000001_locals", "000003_locals", "000004_locals"}
    assert not (cache / "abandoned/lock").exists()
    assert (protected / "file").exists() and (protected / "extension/lock").exists()
    removals = [line.partition(" ")[2].split(": ")[:2] for line in hook_log(lab).splitlines()]
    assert sorted(removals) == [
        [f"epilog job {job.id} uid 61001", f"removed {path}"]
        for path in ("/dev/shm/000002_locals", cache / "abandoned/lock")
    ]
    neighbour.touch("finish")
    neighbour.wait_for_end()
    assert "000001_locals" not in segments(lab)


def test_the_off_switch_and_the_dry_run_remove_nothing_and_the_prolog_clears_up_later(lab):
    with switch(lab, "off"):
        run_to_its_end(lab, f"{SEGMENT} 000005_locals")
    assert "000005_locals" not in hook_log(lab)
    with switch(lab, "dry-run"):
        run_to_its_end(lab, "true")
    assert "would remove /dev/shm/000005_locals" in hook_log(lab)
    assert "000005_locals" in segments(lab)
    job = run_to_its_end(lab, "ls /dev/shm")
    assert "000005_locals" not in job.log
    assert f"prolog job {job.id} uid 61001: removed /dev/shm/000005_locals" in hook_log(lab)


def test_a_stallwatch_that_hangs_or_fails_holds_no_job_and_drains_no_node(lab):
    program = lab.folder / PREFIX.lstrip("/") / "bin/stallwatch"
    real = program.read_text()
    program.write_text("#!/bin/sh\nid -un\n[ -e ~/hung ] && exit 9\ntouch ~/hung\nexec sleep 1000\n")
    try:
        run_to_its_end(lab, "true", user="bob")
    finally:
        program.write_text(real)
    assert os.path.exists(lab.home("bob") / "hung")
    assert hook_log(lab).endswith("uid 61002: bob\n")
    assert lab.pids("n1", "1000") == []
    assert lab.run("sinfo", "-hR").stdout == ""
