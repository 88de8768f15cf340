"""Fits once for each NAME=FOLDER in the arguments, with no resume argument. An empty folder is Lightning's default."""

import importlib
import json
import os
import sys
from fractions import Fraction

import torch
from faults import fault, record

lightning = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))


class Model(lightning.LightningModule):
    def __init__(self, name, rate):
        super().__init__()
        self.save_hyperparameters()  # a Fraction, which torch.load refuses by default
        self.layer = torch.nn.Linear(4, 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), float(self.hparams.rate))

    def configure_callbacks(self):
        if "BEST" in os.environ:  # the earliest epoch is the best
            return [lightning.callbacks.ModelCheckpoint(monitor="step")]
        return [lightning.callbacks.ModelCheckpoint(self.folder, save_top_k=-1)] if self.folder else []

    def on_train_start(self):
        self.first_step = self.global_step

    def training_step(self, batch):
        if self.global_rank == 0:
            fault(self.hparams.name, self.global_step)
        return (self.layer(batch) - 1).square().mean()

    def on_train_end(self):
        if self.global_rank == self.trainer.world_size - 1 and self.global_step == 12:
            record(self.hparams.name, self.first_step, self)


if __name__ == "__main__":
    for name, folder in (argument.split("=") for argument in sys.argv[1:]):
        torch.manual_seed(ord(name))
        model = Model(name, 0.01 if "TUNE" in os.environ else Fraction(1, 100))  # lr_find cannot load one
        model.folder = folder
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", **json.loads(os.environ.get("OPTIONS", "{}")))
        rows = torch.utils.data.DataLoader(torch.randn(8 * trainer.world_size, 4), batch_size=2)
        if "TUNE" in os.environ:
            lightning.tuner.Tuner(trainer).lr_find(model, rows, num_training=3, update_attr=False)
        trainer.fit(model, rows, **json.loads(os.environ.get("FIT", "{}")))
        print("best", os.path.relpath(trainer.checkpoint_callback.best_model_path or "none"), flush=True)
