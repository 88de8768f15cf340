"""Fits once for each NAME=FOLDER in the arguments, with no resume argument unless OPTIONS has one."""

import json
import os
import sys

import torch
from bare_composer import composer
from faults import fault, record


class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, batch):
        return self.layer(batch)

    def loss(self, outputs, batch):
        return (outputs - 1).square().mean()


class Watch(composer.Callback):
    def __init__(self, name):
        self.name, self.first_step = name, None

    def fit_start(self, state, logger):
        self.first_step = state.timestamp.batch.value

    def batch_start(self, state, logger):
        fault(self.name, state.timestamp.batch.value)


for name, folder in (argument.split("=") for argument in sys.argv[1:]):
    torch.manual_seed(ord(name))
    model, watch = Model(), Watch(name)
    trainer = composer.Trainer(
        model=model,
        optimizers=torch.optim.Adam(model.parameters()),
        train_dataloader=torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=2),
        save_folder=folder,
        callbacks=[watch],
        **{"max_duration": "12ba", "save_interval": "4ba"} | json.loads(os.environ.get("OPTIONS", "{}")),
    )
    trainer.fit()
    record(name, watch.first_step, model)
