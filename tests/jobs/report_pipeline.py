"""A DeepSpeed pipeline stops in mid-run, in LoadMicroBatch. Run it with `deepspeed` and two ranks.

The first stage's source of data runs dry and blocks. The script prints only `i, loss` and never saves.
"""

import queue
import sys

import deepspeed
import torch
from deepspeed.pipe import PipelineModule

# This takes minutes to compile, and has no part in the hang.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")
model = PipelineModule([torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)], num_stages=2, loss_fn=torch.nn.MSELoss())
config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 4, "steps_per_print": 10**6}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.05), config=config)

prepared = queue.Queue()
for _ in range(26 if engine.is_first_stage() else 100):
    prepared.put((torch.randn(4, 8), torch.randn(4, 8)))


def feed():
    while True:
        yield prepared.get()


data = feed()
for i in range(50):
    loss = engine.train_batch(data)
    if engine.global_rank == 0:
        print(i, loss.item(), flush=True)
