"""The program that makes every NVML call, so that one that never returns can be left behind.

A thread would not do: one that is stuck in the driver keeps its whole process from ending.
It answers each line of input, a JSON list of the job's pids, with a `gpu_survey.Survey` on one line.
It is run by path, and imports nothing of stallwatch.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

DEVICE_FILE = re.compile(r"/dev/nvidia(\d+)$", re.MULTILINE)
PROCESS_WINDOW = 2.0  # seconds of per-process samples
MOST_XIDS = 32
THROTTLING = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


class Driver:
    def __init__(self, nvml: Any) -> None:
        self.nvml = nvml
        nvml.nvmlInit()
        self.events = self.ask("nvmlEventSetCreate")
        self.xids: dict[int | None, list[int]] = {}
        self.handles = {}
        for index in range(nvml.nvmlDeviceGetCount()):
            # A card that is lost, or denied to this job, must not hide the others.
            if handle := self.ask("nvmlDeviceGetHandleByIndex", index):
                self.handles[index] = handle
                if self.events:
                    self.ask("nvmlDeviceRegisterEvents", handle, nvml.nvmlEventTypeXidCriticalError, self.events)

    def ask(self, query: str, *arguments: Any) -> Any:
        """The answer, or None from a card, driver or pynvml that lacks the query."""
        function: Callable[..., Any] | None = getattr(self.nvml, query, None)
        try:
            return function(*arguments) if function else None
        except (self.nvml.NVMLError, UnicodeDecodeError):
            return None

    def cards(self) -> list[dict[str, Any]]:
        self._collect_xids()
        return [self._card(index, handle) for index, handle in self.handles.items()]

    def _collect_xids(self) -> None:
        for _ in range(MOST_XIDS):
            if not self.events or not (event := self.ask("nvmlEventSetWait_v2", self.events, 0)):
                return
            seen = self.xids.setdefault(self.ask("nvmlDeviceGetIndex", event.device), [])
            if event.eventData not in seen:
                seen.append(event.eventData)

    def _card(self, index: int, handle: Any) -> dict[str, Any]:
        rates = self.ask("nvmlDeviceGetUtilizationRates", handle)
        memory = self.ask("nvmlDeviceGetMemoryInfo", handle)
        power = self.ask("nvmlDeviceGetPowerUsage", handle)
        limit = self.ask("nvmlDeviceGetEnforcedPowerLimit", handle)
        reasons = self.ask("nvmlDeviceGetCurrentClocksThrottleReasons", handle) or 0
        uncorrected = (self.nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self.nvml.NVML_VOLATILE_ECC)
        gpu = {
            "index": index,
            "uuid": self.ask("nvmlDeviceGetUUID", handle) or "",
            "name": self.ask("nvmlDeviceGetName", handle) or "",
            "utilisation": rates and rates.gpu,
            "memory_activity": rates and rates.memory,
            "power_watts": power and power / 1000,
            "power_limit_watts": limit and limit / 1000,
            "memory_used": memory and memory.used,
            "memory_total": memory and memory.total,
            "ecc_uncorrected": self.ask("nvmlDeviceGetTotalEccErrors", handle, *uncorrected),
            "xids": self.xids.get(index, []),
            "throttling": [name for bit, name in THROTTLING.items() if reasons & bit],
        }
        processes = self.ask("nvmlDeviceGetComputeRunningProcesses", handle)
        return {"gpu": gpu, "pids": processes and [process.pid for process in processes]}


def main() -> None:
    sys.path.append(sys.argv[1])
    import pynvml

    try:
        driver = Driver(pynvml)
    except pynvml.NVMLError as error:
        print(json.dumps({"problem": f"NVML did not start: {error}"}), flush=True)
        return
    for _ in sys.stdin:
        print(json.dumps({"cards": driver.cards()}), flush=True)


if __name__ == "__main__":
    main()
