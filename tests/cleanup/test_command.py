import json
import os

import pytest

from tests.cleanup.box import MAP, kept, plant

pytestmark = pytest.mark.slow


def test_a_dry_run_lists_what_would_go_and_stay_and_removes_nothing(box):
    lock = plant(box.cache / "op" / "lock")
    plant(box.shm / "000000_locals")
    plant(box.shm / "dataset.bin")
    for arguments in (["--dry-run"], ["--set", "mode=observe"]):
        result = json.loads(box.clean("--json", *arguments).stdout)
        assert result["removed"] == list(result["reasons"]) == [str(lock), "/dev/shm/000000_locals"]
        assert list(kept(result)) == ["dataset.bin"]
        assert lock.exists() and len(box.segments()) == 2
    assert json.loads(box.clean("--json").stdout)["removed"] == result["removed"]
    assert not lock.exists() and box.segments() == ["dataset.bin"]


def test_each_half_can_be_turned_off(box):
    lock = plant(box.cache / "op" / "lock")
    plant(box.shm / "000000_locals")
    assert box.sweep(settings={"shm": False}, dry_run=True)["removed"] == [str(lock)]
    assert box.sweep(settings={"locks": False}, waited_locks=[lock])["removed"] == ["/dev/shm/000000_locals"]


def test_files_that_the_policy_names_go_unless_they_are_held(box):
    plant(box.shm / "stage_1", "data")
    box.python("file = open(sys.argv[1])", f"/dev/shm/{plant(box.shm / 'stage_2').name}")
    scratch = plant(box.home / "a.tmp")
    policy = plant(box.home / "policy.yaml", "cleanup:\n  files: [/dev/shm/stage_*, ~/*.tmp]\n")
    result = json.loads(box.clean("--json", "--policy", policy).stdout)
    assert result["removed"] == ["/dev/shm/stage_1", str(scratch)]
    assert not scratch.exists() and box.segments() == ["stage_2"]


def test_a_mapped_file_stays_where_the_kernel_grants_no_leases(box, server):
    box.python(MAP, box.cache / "mapped")
    plant(server / "idle")
    assert box.sweep(settings={"files": ["extensions/*"]})["removed"] == [str(box.cache / "idle")]


def test_odd_names_stay_text(box):
    lock = plant(box.cache / os.fsdecode(b"\xff\x1b[2J\nremoved") / "lock")
    [line] = box.clean("--dry-run").stdout.splitlines()
    assert "\\xff" in line and "\x1b" not in line
    assert len(box.sweep()["removed"]) == 1
    assert not lock.exists()


def test_a_bad_duration_is_named_and_nothing_is_removed(box):
    lock = plant(box.cache / "op" / "lock")
    done = box.clean("--prune-builds", "soon")
    assert done.returncode == 125
    assert "--prune-builds: 'soon' is not a duration" in done.stderr
    assert lock.exists()
