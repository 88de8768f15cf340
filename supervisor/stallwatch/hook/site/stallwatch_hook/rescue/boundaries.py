"""Remembers the ends of the latest steps, and tells which of them the weights in memory belong to.

On a GPU the host runs ahead, and only queues its updates. An event before and after each one says how far the device
has come. Nothing here waits for the device.
"""

from __future__ import annotations

import sys
from collections import deque

from . import randomness
from .adapter import Declined
from .buffers import BufferCopies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .adapter import Adapter

_REMEMBERED = 12


class Boundary:
    """The end of one step."""

    def __init__(self, step: int, counters: Any, losses: list[Any]) -> None:
        self.step, self.counters, self.losses = step, counters, losses
        self.random_state = randomness.capture()
        self.groups: list[list[dict[str, Any]]] = []  # each optimizer's; noted by the next update at the latest
        self.optimizer_steps: list[float | None] = []
        self.versions: list[int] = []  # of the buffers that are too large to copy
        self.reached: list[Any] = []  # events
        self.left: list[Any] | None = None  # events before the next update; None until the host has come to it


class Boundaries:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._torch = adapter, sys.modules["torch"]
        self._recent: deque[Boundary] = deque(maxlen=_REMEMBERED)
        places = {each.device for each in parameters_of(adapter)}
        if places - {each for each in places if each.type in ("cpu", "cuda")}:
            raise Declined(f"its weights are on {', '.join(sorted({each.type for each in places}))}")
        self.gpus = sorted(each.index for each in places if each.type == "cuda")
        self._only_gpus = len(self.gpus) == len(places)
        self.side_stream = self._torch.cuda.Stream(self.gpus[0]) if self.gpus else None
        self.buffers = BufferCopies(adapter)
        # Making an event or a stream's object costs more than recording the event.
        self._spare_events: list[list[Any]] = []
        self._streams: dict[Any, Any] = {}

    @property
    def latest(self) -> Boundary | None:
        return self._recent[-1] if self._recent else None

    def note_optimizers(self) -> None:
        """Copy the rates and counters that the next update changes. It costs no time while the GPU has work queued."""
        if self.gpus and self._adapter.rewinds and self._recent and not self._recent[-1].groups:
            boundary, optimizers = self._recent[-1], self._adapter.optimizers()
            boundary.optimizer_steps = [_host_counter(next(iter(each.state.values()), {})) for each in optimizers]
            boundary.groups = [[dict(group) for group in each.param_groups] for each in optimizers]

    def begin_update(self) -> None:
        if self._recent and self._recent[-1].left is None:
            self.note_optimizers()
            self._recent[-1].left = self._events()

    def add(self, step: int, losses: list[Any]) -> Boundary:
        if self._recent:  # if it is of the same step, no update has come between
            self.note_optimizers()
        boundary = Boundary(step, self._adapter.snapshot(), losses)
        boundary.versions = self.buffers.update(self._adapter.optimizers())
        boundary.reached = self._events()
        if self.gpus and len(self._recent) == _REMEMBERED:
            oldest = self._recent.popleft()
            self._spare_events += filter(None, (oldest.reached, oldest.left))
        self._recent.append(boundary)
        return boundary

    def is_caught_up(self) -> bool:
        return not self._recent or all(event.query() for event in self._recent[-1].reached)

    def in_memory(self) -> Boundary:
        """Return the boundary whose state is in memory now, or raise Declined."""
        boundary = next((each for each in reversed(list(self._recent)) if all(e.query() for e in each.reached)), None)
        if boundary is None:
            raise Declined("no step has been completed since the start")
        if boundary.left is not None and (not self._only_gpus or any(event.query() for event in boundary.left)):
            raise Declined("it is inside an update of the weights")
        if self.is_ahead(boundary) and not self._adapter.rewinds:
            raise Declined("the loop's counters have run ahead of the GPU, whose update is still queued")
        return boundary

    def is_ahead(self, boundary: Boundary) -> bool:
        return any(each.left is not None for each in list(self._recent) if each.step >= boundary.step)

    def rewind(self, boundary: Boundary, index: int, state: dict[str, Any]) -> dict[str, Any]:
        """Return an optimizer's state dict with the host's counters and rates set back to the boundary's."""
        if not self.is_ahead(boundary):
            return state
        counted = {_host_counter(entry) for entry in state["state"].values()} - {None}
        is_updating = self._recent[-1].left is not None
        on_host = (value for entry in state["state"].values() for key, value in entry.items() if key != "step")
        if max(counted, default=0) - min(counted, default=0) > is_updating or not all(map(_is_on_gpu, on_host)):  # type: ignore[type-var,operator]
            raise Declined("the optimizer has run ahead of the GPU, with counters that cannot be set back")
        step = boundary.optimizer_steps[index]

        def set_back(entry: dict[str, Any]) -> dict[str, Any]:
            if step is None or _host_counter(entry) is None:
                return entry
            old = entry["step"]
            return {**entry, "step": old.clone().fill_(step) if hasattr(old, "fill_") else type(old)(step)}

        groups = [{**then, "params": now["params"]} for then, now in zip(boundary.groups[index], state["param_groups"])]
        return {**state, "state": {key: set_back(each) for key, each in state["state"].items()}, "param_groups": groups}

    def _events(self) -> list[Any]:
        torch = self._torch
        events = self._spare_events.pop() if self._spare_events else [torch.cuda.Event() for _ in self.gpus]
        for index, event in zip(self.gpus, events):
            key = torch._C._cuda_getCurrentStream(index)
            if key not in self._streams:
                self._streams[key] = torch.cuda.current_stream(index)
            event.record(self._streams[key])
        return events


def parameters_of(adapter: Adapter) -> list[Any]:
    """List the weights that are trained. DeepSpeed's third stage keeps them only as the keys of the state."""
    found: dict[int, Any] = {}
    for optimizer in adapter.optimizers():
        found.update((id(each), each) for group in optimizer.param_groups for each in group["params"])
        found.update((id(each), each) for each in list(optimizer.state) if hasattr(each, "device"))
    return list(found.values())


def _host_counter(entry: Any) -> float | None:
    step = entry.get("step") if isinstance(entry, dict) else None
    return None if step is None or getattr(step, "is_cuda", False) else float(step)


def _is_on_gpu(value: Any) -> bool:
    return value is None or getattr(value, "is_cuda", False)
