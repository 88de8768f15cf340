import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.probes.gpu import GpuProbe

HOLD = """
import mmap, os, sys
folder, context, *minors = sys.argv[1:]
files = [open(f"{folder}/nvidia{minor}") for minor in minors]
if context == "True":
    mapping = mmap.mmap(os.open(f"{folder}/nvidia-uvm", os.O_RDWR), 1)
print(flush=True)
sys.stdin.read()
"""


class FakeDriver:
    """Sets what fake_nvml.c answers. A card is a dict of its lines; a list gives several, and None gives none."""

    def __init__(self, folder):
        self.folder = folder
        self.show()

    def show(self, *cards, **host):
        lines = [f"0 {key} {value}" for key, value in (host | {"cards": len(cards)}).items()]
        for handle, card in enumerate(cards, 1):
            for slot, uuid in enumerate(card.get("instances", []), 1):
                lines.append(f"{handle + 100 * slot} uuid {uuid}")
            for key, value in card.items():
                values = value if isinstance(value, list) else [value]
                lines += [f"{handle} {key} {each}" for each in values if each is not None]
        (self.folder / "next").write_text("\n".join(lines) + "\n")
        (self.folder / "next").replace(self.folder / "state")

    def calls(self, name):
        log = self.folder / "calls"
        return log.read_text().split().count(name) if log.exists() else 0


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library))
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    fake = FakeDriver(tmp_path)
    yield fake
    fake.show()  # frees whatever is still stuck


@pytest.fixture
def make_probe(driver):
    probes = []

    def make(**options):
        probes.append(GpuProbe(**options))
        return probes[-1]

    yield make
    for probe in probes:
        probe.close()


@pytest.fixture
def probe(make_probe):
    return make_probe()


@pytest.fixture
def holder(tmp_path):
    """Starts a process that holds stand-ins for the device files, as {minor: descriptors}."""
    folder, processes = tmp_path / "dev", []
    folder.mkdir()
    for name in ("-uvm", *range(4)):
        (folder / f"nvidia{name}").write_text("x")

    def start(descriptors, context=True):
        minors = [str(minor) for minor, count in descriptors.items() for _ in range(count)]
        command = [sys.executable, "-IS", "-c", HOLD, folder, str(context), *minors]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert processes[-1].stdout.readline()
        return processes[-1].pid

    yield start
    for process in processes:
        process.communicate()
