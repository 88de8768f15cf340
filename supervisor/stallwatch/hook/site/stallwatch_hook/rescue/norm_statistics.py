"""A copy of the running statistics of torch's own BatchNorm layers, made by one call a step.

A model may have hundreds, and to look each one up would cost more than all the rest of the bookkeeping. These layers
update them in place, so one is looked up a step, in turn, and all of them before a rescue.
"""

from __future__ import annotations

import itertools
import sys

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
        self._find()

    def update(self) -> None:
        if not self.paths:
            return
        if not self._is_in_place(next(self._turns)):
            self._find()
        self._torch.cat(self._bytes, out=self._copy)

    def are_in_place(self) -> bool:
        return all(map(self._is_in_place, self.paths))

    def by_name(self, view: HostView) -> dict[str, Any]:
        """Return the copy as tensors on the host. Each has its own storage, or a save would take them for tied."""
        parts = view.on_host(self._copy).split([len(each) for each in self._bytes]) if self.paths else ()
        pairs = zip(self._found.items(), parts)
        return {path: part.clone().view(like.dtype).view(like.shape) for (path, like), part in pairs}

    def _is_in_place(self, path: str) -> bool:
        owner, name = self.paths[path]
        return bool(owner[name].data_ptr() == self._found[path].data_ptr())

    def _find(self) -> None:
        self.version += 1
        self._found = {path: owner[name].data for path, (owner, name) in self.paths.items()}
        self._bytes = [each.view(-1).view(self._torch.uint8) for each in self._found.values()]
        self._copy = self._torch.cat(self._bytes) if self._bytes else None
