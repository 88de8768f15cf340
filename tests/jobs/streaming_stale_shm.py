"""mosaicml-streaming after SIGKILL: the shared memory of the dead run meets the next one.

The first run SIGKILLs itself in mid-epoch, resource trackers included, as a scheduler or
a container stop does. With streaming 0.7.0 and two ranks, every later run hangs until
/dev/shm/000000_* is removed. Release 0.13.0 moves to a new prefix and only leaks.
"""

import os
import signal
import sys
import types

import psutil
import torch.distributed as dist
from common import first_time
from torch.utils.data import DataLoader

# These optional parts need torchvision and tokenizers; the dataset itself does not.
for part in ("vision", "text", "multimodal"):
    sys.modules[f"streaming.{part}"] = types.ModuleType(part)
from streaming.base import MDSWriter, StreamingDataset  # noqa: E402

out = os.path.abspath(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()
die = first_time(out)

if rank == 0 and not os.path.exists(f"{out}/data/index.json"):
    with MDSWriter(out=f"{out}/data", columns={"text": "str"}, size_limit=1024) as writer:
        for number in range(160):
            writer.write({"text": str(number)})
dist.barrier()

dataset = StreamingDataset(local=f"{out}/data", batch_size=4)
print(f"rank {rank} starts training with prefix {dataset._shm_prefix_int}", flush=True)
for step, _batch in enumerate(DataLoader(dataset, batch_size=4, num_workers=1), 1):
    dist.barrier()
    if rank == 0:
        print(f"step {step}/20", flush=True)
    if die and step == 5:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or DataLoader raises and atexit tidies up
        for child in psutil.Process().children(recursive=True):
            child.kill()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

print(f"rank {rank} finished", flush=True)
dist.destroy_process_group()
