"""A copy of the running statistics of torch's own BatchNorm layers, made by one call a step.

A model may have hundreds, and to look each one up would cost more than all the rest of the bookkeeping. These layers
update them in place, so one is looked up a step, in turn, and all of them before a rescue.
"""

from __future__ import annotations

import itertools
import sys

from .spans import MemorySpan, join

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .host_view import HostView


class NormStatistics:
    def __init__(self, buffers: list[tuple[str, Any, str]]) -> None:
        """Take those that are such statistics from `buffers`, which has each one's path, module and name."""
        self._torch = sys.modules["torch"]
        found = [
            (path, part._buffers, name)
            for path, part, name in buffers
            if type(part).__module__ == "torch.nn.modules.batchnorm" and part._buffers[name].is_contiguous()
        ]
        devices = [owner[name].device for _, owner, name in found]
        self.paths = {path: (owner, name) for (path, owner, name), on in zip(found, devices) if on == devices[0]}
        self.version = 0  # rises when they have been replaced, as by `model.to`, which voids the copy of earlier steps
        self._turns = itertools.cycle(self.paths)
        self._extra: list[Any] = []
        self._find(may_join=True)

    def copy_along(self, extra: Any) -> bool:
        """Copy these bytes too from now on, which saves a call of their own. False if that cannot be done."""
        is_possible = bool(self.paths) and extra is not None and extra.device == self._sources[0].device
        before, self._extra = self._extra, [extra] if is_possible else []
        self._sources[len(self._sources) - len(before) :] = self._extra
        if [*map(len, before)] != [*map(len, self._extra)]:
            self._allocate()
        return is_possible

    def extra_copy(self) -> list[Any]:
        return self._targets[-1:] if self._extra else []

    def update(self) -> None:
        if not self.paths:
            return
        if not (self._is_in_place(next(self._turns)) and all(map(MemorySpan.is_readable, self._spans))):
            self._find(may_join=False)  # a job that moves them once may do so at every step, and joining takes long
        if self._spans:
            self._torch._foreach_copy_(self._targets, self._sources)
        else:
            self._torch.cat(self._sources, out=self._copy)

    def are_in_place(self) -> bool:
        return all(map(self._is_in_place, self.paths))

    def by_name(self, view: HostView) -> dict[str, Any]:
        """Return the copy as tensors on the host. Each has its own storage, or a save would take them for tied."""
        copies = {}
        for path, like in self._found.items():
            index, start = self._places[path]
            part = view.on_host(self._targets[index])[start : start + like.numel() * like.element_size()]
            copies[path] = part.clone().view(like.dtype).view(like.shape)
        return copies

    def _is_in_place(self, path: str) -> bool:
        owner, name = self.paths[path]
        return bool(owner[name].data_ptr() == self._addresses[path])

    def _find(self, may_join: bool) -> None:
        self._found = {path: owner[name].data for path, (owner, name) in self.paths.items()}
        self._addresses = {path: each.data_ptr() for path, each in self._found.items()}
        parts = [each.view(-1).view(self._torch.uint8) for each in self._found.values()]
        self._spans = join(parts) if may_join else []
        spans = self._spans or [MemorySpan([each]) for each in parts]
        places = {id(part): (n, part.data_ptr() - span.start) for n, span in enumerate(spans) for part in span.parts}
        self._places = {path: places[id(part)] for path, part in zip(self._found, parts)}
        self._sources = [each.memory for each in spans] + self._extra
        self._allocate()

    def _allocate(self) -> None:
        self.version += 1
        if self._sources:
            self._copy = self._torch.cat(self._sources)
            self._targets: list[Any] = list(self._copy.split([*map(len, self._sources)]))
