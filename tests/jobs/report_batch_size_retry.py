"""An extension loads, the bar shows 0/6, then 0/12, then nothing. Run it with torchrun and two ranks.

Rank 0 alone runs out of memory, so auto_find_batch_size starts its loop again while rank 1 stays in the first step.
The retry and the hang are Trainer's own. The error is injected, and a one-line extension stands in for DeepSpeed's
cpu_adam, which takes minutes to build.
"""

import functools
import os
import sys

import torch
from report_common import samples, settings, tiny_model
from torch.nn.parallel import DistributedDataParallel
from torch.utils.cpp_extension import load_inline
from transformers import Trainer

out = sys.argv[1]
os.environ.setdefault("TORCH_EXTENSIONS_DIR", os.path.abspath(f"{out}/torch_extensions"))
load_inline("cpu_adam", "int ready() { return 1; }", is_python_module=False, no_implicit_headers=True)
print("Loading extension module cpu_adam...", flush=True)
# Let the retry wrap the model again without its peer, so that it gets as far as a second bar.
DistributedDataParallel.__init__ = functools.partialmethod(DistributedDataParallel.__init__, init_sync=False)


class TightTrainer(Trainer):
    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs, **options)
        if self.args.process_index == 0 and len(inputs["input_ids"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss


arguments = settings(out, num_train_epochs=1, auto_find_batch_size=True)
TightTrainer(model=tiny_model(), args=arguments, train_dataset=samples(24)).train()
