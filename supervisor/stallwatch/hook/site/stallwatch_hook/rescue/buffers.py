"""Copies of a module's buffers as they were at the last step's end, since the next forward pass changes them.

A few weights are copied along, to tell whether anything but the optimizer has changed the weights since.
"""

from __future__ import annotations

import operator
import sys

from .adapter import Declined
from .norm_statistics import NormStatistics

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .adapter import Adapter
    from .host_view import HostView

_MAX_BYTES = 64 << 20
_SAMPLE = 16


class BufferCopies:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._torch, module = adapter, sys.modules["torch"], adapter.module
        found = [
            (f"{prefix}.{name}".lstrip("."), part, name)
            for prefix, part in (module.named_modules(remove_duplicate=False) if module is not None else ())
            for name, buffer in part._buffers.items()
            if type(buffer) is self._torch.Tensor and name not in part._non_persistent_buffers_set
        ]
        self._statistics = NormStatistics(found)
        sized = [
            (part._buffers[name].numel() * part._buffers[name].element_size(), path, part._buffers, name)
            for path, part, name in found
            if path not in self._statistics.paths
        ]
        # A buffer is looked up in its owner at each step, since a module may replace it.
        self._paths: list[str] = []
        self._owners: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._large: list[tuple[dict[str, Any], str]] = []
        total = 0
        for size, path, owner, name in sorted(sized, key=lambda each: each[0]):
            total += size
            if total > _MAX_BYTES:
                self._large.append((owner, name))
                continue
            self._paths.append(path)
            self._owners.append(owner)
            self._names.append(name)
        self._live: list[Any] = []  # the buffers, and then the sample
        self._copies: list[Any] = []
        self._batches: list[tuple[list[Any], list[Any]]] = []  # a list of one type is copied by one kernel
        self._sampled_at = 0  # the address of the weights
        self._own_sample: list[Any] = []  # unless it is copied with the statistics

    def by_name(self, view: HostView) -> dict[str, Any]:
        return {**dict(zip(self._paths, self._copies)), **self._statistics.by_name(view)}

    def update(self, optimizers: list[Any]) -> list[int]:
        """Queue the copies, and return the versions of the buffers that are too large for one."""
        weights = self._weights(optimizers)
        if (address := 0 if weights is None else weights.data_ptr()) != self._sampled_at:
            self._sampled_at, sample = address, self._sample_of(weights)
            self._own_sample = [] if self._statistics.copy_along(sample) or sample is None else [sample]
        self._statistics.update()
        live = [*map(operator.getitem, self._owners, self._names), *self._own_sample]
        if len(live) != len(self._live) or not all(map(operator.is_, live, self._live)):
            self._arrange(live)
        try:
            for targets, sources in self._batches:
                self._torch._foreach_copy_(targets, sources)
        except RuntimeError:  # one was resized in place, as a quantisation observer's is
            self._arrange(live)
        return self._versions()

    def require_unchanged(self, versions: list[int], view: HostView) -> None:
        """Decline if the weights were changed outside an update: swapped for their average, say, or pruned."""
        if versions != self._versions() or not self._statistics.are_in_place():
            raise Declined("a buffer has been replaced since the last step, or a large one has changed")
        now = self._sample_of(self._weights(self._adapter.optimizers()))
        for then in self._statistics.extra_copy() or self._copies[len(self._paths) :]:
            if now is not None and view.head(now, len(then)) != view.head(then, len(then)):
                raise Declined("the weights have changed since the last step, outside the optimizer")

    def _versions(self) -> list[int]:
        large = [owner[name]._version for owner, name in self._large] if self._large else ()
        return [self._statistics.version, *large]

    def _weights(self, optimizers: list[Any]) -> Any:
        """Return the weights to take a sample of, if any. A shard's would change whenever it is gathered."""
        if self._adapter.writers == "all" or not optimizers:
            return None
        trained = optimizers[-1].param_groups[0]["params"]
        return trained[-1] if trained else None

    def _sample_of(self, weights: Any) -> Any:
        if type(getattr(weights, "data", None)) is not self._torch.Tensor or not weights.is_contiguous():
            return None
        return weights.data.view(-1)[:_SAMPLE].view(self._torch.uint8) if weights.numel() else None

    def _arrange(self, live: list[Any]) -> None:
        """Copy afresh. Where the shapes allow, the old copies are kept: on a GPU, they may be of the step it holds."""
        sources = [each.detach() if each.requires_grad else each for each in live]
        if [(each.shape, each.dtype) for each in sources] != [(each.shape, each.dtype) for each in self._copies]:
            self._copies = [each.clone() for each in sources]
            self._adapter.rewinds &= not self._live
        kinds: dict[Any, tuple[list[Any], list[Any]]] = {}
        for copy, source in zip(self._copies, sources):
            batch = kinds.setdefault(source.dtype, ([], []))
            batch[0].append(copy)
            batch[1].append(source)
        self._live, self._batches = live, list(kinds.values())
