"""A healthy job that needs each kind of file that cleanup removes. It pauses at each, until a line on stdin."""

import sys
import types
from pathlib import Path

import torch
from torch.utils.cpp_extension import load_inline
from torch.utils.data import DataLoader

for part in ("vision", "text", "multimodal"):  # they need torchvision and tokenizers
    sys.modules[f"streaming.{part}"] = types.ModuleType(part)
from streaming.base import MDSWriter, StreamingDataset  # noqa: E402


def pause(stage):
    print(stage, flush=True)
    sys.stdin.readline()


def collate(samples):
    return torch.tensor([sample["number"] for sample in samples])


torch.multiprocessing.set_sharing_strategy("file_system")
with MDSWriter(out="data", columns={"number": "int"}, size_limit=1024) as writer:
    for number in range(64):
        writer.write({"number": number})
dataset = StreamingDataset(local=str(Path("data").absolute()), batch_size=4)
for epoch in range(3):
    batches = iter(DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=collate))
    seen = [next(batches)]
    if epoch == 1:
        pause("loading")
    seen += batches
    assert sorted(torch.cat(seen).tolist()) == list(range(64))

# Its producer has ended, so nobody maps this tensor and the pid in its name is dead.
queue = torch.multiprocessing.SimpleQueue()
torch.ones(1).share_memory_()
producer = torch.multiprocessing.Process(target=lambda: queue.put(torch.arange(4)))
producer.start()
producer.join()
pause("queued")
assert queue.get().tolist() == [0, 1, 2, 3]

# The compiler waits for this pipe, so the build lasts until the test writes to it.
print("building", flush=True)
load_inline("op", f'#include "{Path("gate").absolute()}"', is_python_module=False, no_implicit_headers=True)
print("finished", flush=True)
