"""Joins small GPU tensors that lie close together into spans of memory, since a copy costs by the number of tensors.

A span also covers the gaps between its tensors. That is safe to read while one of them is there: torch's allocator
gives memory back to the driver only in whole pages.
"""

from __future__ import annotations

import sys
import types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PAGE = 2 << 20
_MAX_BYTES = 32 << 20


class MemorySpan:
    def __init__(self, parts: list[Any]) -> None:
        """`parts` are flat tensors of bytes. Several must be in one page."""
        self._anchor = min(parts, key=lambda each: each.data_ptr())
        self.start = self._anchor.data_ptr()
        size = max(each.data_ptr() + len(each) for each in parts) - self.start
        interface = {"shape": (size,), "typestr": "|u1", "data": (self.start, False), "version": 2}
        described = types.SimpleNamespace(__cuda_array_interface__=interface)
        self.parts = parts
        self.memory = sys.modules["torch"].as_tensor(described, device=parts[0].device) if parts[1:] else parts[0]

    def is_readable(self) -> bool:
        """False once the first tensor's storage has been resized, and so has moved."""
        return bool(self._anchor.data_ptr() == self.start)


def join(parts: list[Any]) -> list[MemorySpan]:
    """Return spans that cover all of `parts`, or none if that would not be safe or would take much memory."""
    cuda = sys.modules["torch"].cuda
    if not (parts and parts[0].is_cuda and cuda.get_allocator_backend() == "native"):
        return []
    segments = [range(each["address"], each["address"] + each["total_size"]) for each in cuda.memory_snapshot()]
    spans = [MemorySpan(group) for group in by_page(parts, segments)]
    are_views = all(each.memory.data_ptr() == each.start for each in spans)
    return spans if are_views and sum(len(each.memory) for each in spans) <= _MAX_BYTES else []


def by_page(parts: list[Any], segments: list[range]) -> list[list[Any]]:
    """Group the tensors that lie within one page of one of the allocator's segments. Any other stays alone."""
    groups: dict[object, list[Any]] = {}
    for part in parts:
        first, last = part.data_ptr(), part.data_ptr() + len(part) - 1
        segment = next((each for each in segments if first in each), None)
        is_in_one = segment is not None and first // _PAGE == last // _PAGE
        groups.setdefault((segment, first // _PAGE) if is_in_one else id(part), []).append(part)
    return list(groups.values())
