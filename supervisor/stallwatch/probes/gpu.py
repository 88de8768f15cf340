"""Readings of the job's own GPUs."""

import time
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from stallwatch.probes.gpu_link import NvmlLink
from stallwatch.probes.snapshot import Gpu


class GpuProbe:
    """No method raises, and none waits longer than its timeout."""

    def __init__(self, patience: float = 60.0) -> None:
        self.problem: str | None = None  # why the last `read` has no reading
        self._link = NvmlLink(patience)

    @property
    def pid(self) -> int | None:
        """The child that makes the NVML calls, which is no part of the job."""
        return self._link.pid

    def read(self, pids: Collection[int], environment: Mapping[str, str], timeout: float = 1.0) -> list[Gpu]:
        survey = self._link.survey(pids, timeout)
        self.problem = survey.problem
        return [
            replace(card.gpu, job_pids=own, shared=own != card.pids)
            for card in survey.cards
            if (own := [pid for pid in card.pids or [] if pid in pids])
        ]

    def wait_released(self, pids: Collection[int], timeout: float) -> list[int]:
        deadline = time.monotonic() + timeout
        while True:
            listed = sorted({pid for gpu in self.read(pids, {}, timeout) for pid in gpu.job_pids})
            if not listed or time.monotonic() >= deadline:
                return listed
            time.sleep(0.05)

    def close(self) -> None:
        self._link.close()
