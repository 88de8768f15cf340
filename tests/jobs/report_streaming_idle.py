"""The job prints `Starting training...` and idles, after an earlier run was killed. Use torchrun and two ranks.

`--killed` is that earlier run. The dataset and its hang are mosaicml-streaming's own; a plain loop stands in for
Composer, which needs an older torch.
"""

import os
import signal
import sys
import types

import psutil
import torch.distributed as dist
from torch.utils.data import DataLoader

# These optional parts need torchvision and tokenizers; the dataset itself does not.
sys.modules.update({f"streaming.{part}": types.ModuleType(part) for part in ("vision", "text", "multimodal")})
from streaming.base import MDSWriter, StreamingDataset  # noqa: E402


def die_with_children():
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for process in psutil.Process().children(recursive=True):
        process.kill()
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


data = os.path.abspath(f"{sys.argv[1]}/data")
dist.init_process_group("gloo")
if dist.get_rank() == 0 and not os.path.exists(data):
    with MDSWriter(out=data, columns={"number": "int"}) as shards:
        for number in range(80):
            shards.write({"number": number})
dist.barrier()

loader = DataLoader(StreamingDataset(local=data, batch_size=4), batch_size=4, num_workers=1)
print("Starting training...", flush=True)
for batch, _ in enumerate(loader, 1):
    dist.barrier()
    if dist.get_rank() == 0:
        print(f"[batch={batch}/10]:", flush=True)
    if batch == 3 and "--killed" in sys.argv:
        die_with_children()
dist.destroy_process_group()
