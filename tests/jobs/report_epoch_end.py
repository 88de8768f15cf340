"""Trainer stops at the end of its first epoch, before any checkpoint. Run it with torchrun and two ranks.

The script shards its own data, and rank 1 gets one batch more than rank 0.
"""

import sys

from report_common import samples, settings, tiny_model
from torch.utils.data import DataLoader
from transformers import Trainer

BATCHES = 7


class ShardingTrainer(Trainer):
    def get_train_dataloader(self):
        return DataLoader(samples(2 * (BATCHES + self.args.process_index)), batch_size=2)


arguments = settings(
    sys.argv[1],
    num_train_epochs=3,
    eval_strategy="epoch",
    save_strategy="epoch",
    average_tokens_across_devices=False,
    ddp_broadcast_buffers=False,
)
ShardingTrainer(model=tiny_model(), args=arguments, train_dataset=samples(2), eval_dataset=samples(4)).train()
