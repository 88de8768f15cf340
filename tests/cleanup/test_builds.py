import os

import pytest

from tests.cleanup.box import HOLD_LOCK, MAP, NOBODY, aged, kept, needs_root, plant

pytestmark = pytest.mark.slow

DAY = 86400
RECIPE = "cflags = -DTORCH_EXTENSION_NAME=op\nbuild main.o: compile main.cpp\nbuild op.so: link main.o\n"


def built(folder, age=10):
    for name in ("main.cpp", "main.o", "op.so", ".ninja_log"):
        plant(folder / name, age=age)
    plant(folder / "build.ninja", RECIPE, age=age)
    return aged(folder, age)


def test_a_build_that_keeps_failing_goes_alone(box):
    failing, sound = built(box.cache / "op"), built(box.cache / "sound")
    plant(failing / "lock")
    result = box.sweep(failed_builds=["op", "..", "missing"])
    assert (result["removed"], result["kept"], result["blocked_builds"]) == ([str(failing)], [], [])
    assert list(box.cache.iterdir()) == [sound]


@pytest.mark.parametrize(("use", "name"), [(HOLD_LOCK, "lock"), (MAP, "op.so")], ids=["building", "loaded"])
def test_a_build_that_another_job_uses_stays(box, use, name):
    folder = built(box.cache / "op")
    box.python(use, folder / name)
    before = sorted(folder.iterdir())
    result = box.sweep(failed_builds=["op"], prune_after=0)
    assert (result["removed"], result["blocked_builds"]) == ([], ["op"])
    assert sorted(folder.iterdir()) == before


@needs_root
def test_a_build_that_another_user_shares_stays(box):
    os.chown(built(box.cache / "op") / "op.so", NOBODY, NOBODY)
    assert "another user" in kept(box.sweep(failed_builds=["op"]))["op"]


def test_a_library_that_another_host_may_have_loaded_stays(box, server):
    folder = built(server / "op")
    assert box.sweep(failed_builds=["op"])["blocked_builds"] == ["op"]
    (folder / "op.so").unlink()
    assert box.sweep(failed_builds=["op"])["removed"] == [str(box.cache / "op")]


def test_a_build_among_the_users_own_files_loses_only_its_products(box):
    outside, inside = built(box.home / "project"), built(box.cache / "op")
    plant(outside / "vendor.so")
    plant(inside / "model.pt")
    box.sweep(failed_builds=[outside, "op"])
    assert sorted(os.listdir(outside)) == ["main.cpp", "vendor.so"]
    assert sorted(os.listdir(inside)) == ["main.cpp", "model.pt"]


def test_pruning_takes_only_builds_that_nobody_has_used_for_that_long(box):
    old = built(box.cache / "py311_cpu" / "op", age=40 * DAY)
    built(box.cache / "recent", age=20 * DAY)
    aged(built(box.cache / "loaded", age=40 * DAY), DAY)
    aged(plant(box.cache / "not_a_build" / "vendor.so", age=40 * DAY).parent, 40 * DAY)
    assert box.clean().stdout == "nothing to remove\n"
    assert box.clean("--prune-builds", "30d").stdout == f"removed {old}: it has not been used for 40.0 days\n"
    assert not old.exists()
