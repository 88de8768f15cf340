"""What the driver says of every card on the host, before the job's own are picked out."""

from msgspec import Struct

from stallwatch.probes.snapshot import Gpu


class Card(Struct, omit_defaults=True):
    gpu: Gpu
    pids: list[int] | None = None  # as NVML numbers them


class Survey(Struct, omit_defaults=True):
    cards: list[Card] = []
    problem: str | None = None
