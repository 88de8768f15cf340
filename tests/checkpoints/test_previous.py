"""The earlier versions of one save's files go together or not at all."""

import os

import pytest

from stallwatch.checkpoints import previous
from stallwatch.model.checkpoints import Checkpoint
from tests.checkpoints.builders import torch_bytes


@pytest.mark.parametrize(("listed_after", "left"), [("model", 2), ("optimizer", 0)])
def test_a_list_from_the_middle_of_a_save_releases_nothing(tmp_path, listed_after, left):
    (store := tmp_path / ".stallwatch-kept-a/previous/last").mkdir(parents=True)
    (folder := tmp_path / "last").mkdir()
    stores, lists = [str(store.parents[1])], {}
    for part in ("model", "optimizer"):
        (store / f"{part}.pt.2.previous").write_bytes(torch_bytes({part: 1}))
        lists[part] = previous.list_previous(stores)
        (folder / f"{part}.pt").write_bytes(torch_bytes({part: 2}))
        os.utime(folder / f"{part}.pt", (lists[part][-1].replaced + 1,) * 2)
    previous.release_outdated(stores, lists[listed_after], Checkpoint(str(folder), 2, "torch", True, ""))
    assert len(previous.list_previous(stores)) == left
