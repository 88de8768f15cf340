"""One rank's part in one rescue: hold the training, examine its state, and write it if the supervisor says so."""

from __future__ import annotations

import contextlib
import os
import queue
import threading

from .. import channel
from . import checks, randomness
from .adapter import Declined, Writing
from .boundaries import Boundary
from .detour import detour
from .host_view import HostView

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .keeper import Keeper


class RescueSession:
    """Its work is done on a thread of its own, which may block for good; `status` is answered all the same."""

    def __init__(self, keeper: Keeper, refusal: str = "") -> None:
        self._keeper, self._adapter, self._view = keeper, keeper.adapter, HostView()
        self._fields: dict[str, Any] = {"phase": "holding"}
        self._orders: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._is_open = True
        self.thread = threading.Thread(target=self._run, args=(refusal,), name="stallwatch-rescue", daemon=True)
        self.thread.start()

    def status(self) -> dict[str, Any]:
        keeper, adapter = self._keeper, self._adapter
        # Whole blocks only, so that a save which just prints does not seem to advance.
        written = checks.bytes_written(f"/proc/self/task/{self.thread.native_id}/io") >> 16
        return {
            **self._fields,
            "framework": adapter.framework,
            "writers": adapter.writers,
            "directory": adapter.directory,
            "saving": keeper.is_saving,
            "paused": keeper.is_paused,
            "ending": keeper.is_ending,
            "headway": self._view.headway + written,
        }

    def write(self, order: dict[str, Any]) -> None:
        if self._fields["phase"] == "held":
            self._fields["phase"] = "writing"
            self._orders.put(order)

    def close(self) -> None:
        self._is_open = False
        self._orders.put(None)

    def _run(self, refusal: str) -> None:
        try:
            if refusal:
                raise Declined(refusal)
            boundary = self._examine()
            order = self._orders.get()
            if order:
                self._write(boundary, order)
                self._fields["phase"] = "written"
        except Declined as reason:
            self._fields.update(phase="failed", problem=str(reason), tainted=reason.tainted)
        except BaseException as error:  # the job's own save may call sys.exit
            self._fields.update(phase="failed", problem=f"{type(error).__name__}: {error}".strip()[:300])
        finally:
            self._view.close()

    def _examine(self) -> Boundary:
        keeper, adapter = self._keeper, self._adapter
        keeper.hold(lambda: self._is_open)
        boundary, fields = self._boundary(), {}
        fields["entry"] = adapter.entry(boundary)
        if keeper.boundaries:
            # A loss that the GPU has yet to compute is memory with anything in it.
            losses = boundary.losses + [each for each in keeper.losses if not each.is_cuda]
            checks.require_finite([checks.local_part(each) for each in losses], self._view, "the loss is")
            keeper.boundaries.buffers.require_unchanged(boundary.versions, self._view)
            if adapter.world > 1 and adapter.writers != "all":
                fields["digest"] = checks.digest(adapter, self._view)
            self._check(boundary)
        size = checks.size_of(adapter) if keeper.boundaries else 0
        self._fields.update(fields, phase="held", step=boundary.step, size=size)
        return boundary

    def _boundary(self) -> Boundary:
        keeper = self._keeper
        if keeper.problem:
            raise keeper.problem
        if keeper.boundaries:
            return keeper.boundaries.in_memory()
        if keeper.is_updating:
            raise Declined("it is inside an update of the weights")
        return Boundary(0, None, [])  # a loop with no torch optimizer

    def _check(self, boundary: Boundary) -> None:
        if not self._is_open:
            raise Declined("it was abandoned")
        if self._boundary().step != boundary.step:
            raise Declined("the GPU went on to the next step while its memory was read")

    def _write(self, boundary: Boundary, order: dict[str, Any]) -> None:
        adapter, boundaries, view = self._adapter, self._keeper.boundaries, self._view
        staging = os.path.join(adapter.directory, order["staging"])
        writing = Writing(boundary, view, staging, lambda: self._check(boundary))
        writing.has_all_ranks = order["ranks"] == adapter.world
        writing.random_states = {**randomness.decode_records(order["records"]), adapter.rank: boundary.random_state}
        around: Any = contextlib.nullcontext()
        if boundaries:
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
            checks.require_memory(adapter, min(order["ranks"], local_ranks))
            checks.require_finite(checks.state_of(adapter), view, "the weights or the optimizer's state are")
            writing.buffers = boundaries.buffers.by_name(view)
            writing.rewind = lambda index, state: boundaries.rewind(boundary, index, state)
            around = detour(view, writing.has_all_ranks, boundaries.side_stream)
        with around:
            adapter.write(writing)
        writing.check()
        if boundaries:
            boundaries.buffers.require_unchanged(boundary.versions, view)
        if adapter.directory:
            channel.notify("saved", path=os.path.join(adapter.directory, self._fields["entry"]))
