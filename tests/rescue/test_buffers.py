"""The copies of a model's buffers are those of the last step's end, or the rescue is declined."""

from types import SimpleNamespace

import pytest

from stallwatch.hook.site.stallwatch_hook.rescue import spans
from stallwatch.hook.site.stallwatch_hook.rescue.adapter import Declined
from stallwatch.hook.site.stallwatch_hook.rescue.buffers import BufferCopies
from stallwatch.hook.site.stallwatch_hook.rescue.host_view import HostView

pytestmark = pytest.mark.torch


@pytest.fixture
def model():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3))
    model.register_buffer("queue", torch.ones(2))
    model.train_once = lambda: model(torch.randn(4, 3, dtype=model[0].weight.dtype))
    return model


def copies_of(model):
    return BufferCopies(SimpleNamespace(module=model, writers="one", rewinds=True, optimizers=list))


@pytest.mark.parametrize("change", ["train", "double", "bfloat16"])
def test_the_copies_are_of_the_steps_end_though_a_forward_pass_has_followed(model, change):
    copies = copies_of(model)
    copies.update([]), getattr(model, change)(), model.train_once()
    versions, expected = copies.update([]), {name: each.clone() for name, each in model.named_buffers()}
    model.train_once()
    copies.require_unchanged(versions, HostView())
    found = copies.by_name(HostView())
    assert {name: (each.dtype, each.tolist()) for name, each in found.items()} == {
        name: (each.dtype, each.tolist()) for name, each in expected.items()
    }
    assert len({each.untyped_storage().data_ptr() for each in found.values()}) == len(found)


def test_a_statistic_that_is_replaced_declines_a_rescue_until_it_is_copied_again(model):
    copies = copies_of(model)
    model[1].running_var = model[1].running_var + 1
    stale = copies.update([])
    with pytest.raises(Declined):
        copies.require_unchanged(stale, HostView())
    *_, fresh = (copies.update([]) for _ in model.buffers())
    copies.require_unchanged(fresh, HostView())
    assert copies.by_name(HostView())["1.running_var"].tolist() == [2, 2, 2]
    with pytest.raises(Declined):  # the GPU may still be at that step
        copies.require_unchanged(stale, HostView())


@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize("update_replaces_weights", [True, False])
def test_weights_that_change_outside_an_update_decline_a_rescue(model, has_statistics, update_replaces_weights):
    import torch

    model = model if has_statistics else torch.nn.Linear(3, 3)
    optimizers, weights = [torch.optim.SGD(model.parameters())], list(model.parameters())[-1]
    copies = BufferCopies(SimpleNamespace(module=model, writers="one", rewinds=True, optimizers=lambda: optimizers))
    before = copies.update(optimizers)
    weights.data = weights.data + 1 if update_replaces_weights else weights.data.add_(1)
    assert copies.update(optimizers) == before
    copies.require_unchanged(before, HostView())
    assert copies.by_name(HostView()).keys() == dict(model.named_buffers()).keys()
    weights.data.mul_(0.5)
    with pytest.raises(Declined, match="outside the optimizer"):
        copies.require_unchanged(before, HostView())


def test_only_tensors_within_one_page_of_one_segment_are_joined():
    class Part(bytes):
        def data_ptr(self):
            return self.address

    page, parts = 2 << 20, {}
    places = {"a": 0, "b": 4096, "across": page - 8, "next": page + 64, "c": 8192, "x": 9 * page, "y": 9 * page + 512}
    for name, address in places.items():
        parts[name] = Part(name.encode().ljust(16))
        parts[name].address = address
    groups = spans.by_page(list(parts.values()), [range(8192), range(8192, 2 * page)])
    assert [b"".join(group).split() for group in groups] == [
        [b"a", b"b"],
        [b"across"],
        [b"next"],
        [b"c"],
        [b"x"],
        [b"y"],
    ]
