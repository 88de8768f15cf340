"""Whether the job's GPUs do work, from one reading of each."""

from collections.abc import Mapping, Sequence
from typing import Literal

from stallwatch.probes.snapshot import Gpu

GpuState = Literal["working", "spinning", "idle", "unknown"]


def gpu_state(gpus: Sequence[Gpu], training_watts: Mapping[str, float]) -> GpuState:
    states = {_state(gpu, training_watts.get(gpu.uuid)) for gpu in gpus}
    order: tuple[GpuState, ...] = ("working", "unknown", "spinning", "idle")
    return next((state for state in order if state in states), "unknown")


def learn_watts(training_watts: Mapping[str, float], gpus: Sequence[Gpu]) -> dict[str, float]:
    learned = dict(training_watts)
    for gpu in gpus:
        if gpu.power_watts and not gpu.shared:
            learned[gpu.uuid] = 0.8 * learned.get(gpu.uuid, gpu.power_watts) + 0.2 * gpu.power_watts
    return learned


def _state(gpu: Gpu, trained_at: float | None) -> GpuState:
    level = trained_at or gpu.power_limit_watts
    if gpu.shared or gpu.utilisation is None or gpu.power_watts is None or not level:
        return "unknown"
    if not gpu.utilisation:
        return "idle"
    return "spinning" if gpu.utilisation > 98 and not gpu.memory_activity and gpu.power_watts < level / 3 else "working"
