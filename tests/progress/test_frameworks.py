"""Output that real libraries print, not our idea of it."""

import io
import subprocess
import sys

import pytest
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from tqdm import tqdm

from stallwatch.progress.reader import ProgressReader
from tests.progress.logs import read
from tests.support import job_environment


@pytest.mark.parametrize(
    "options",
    [{}, {"ascii": True}, {"ncols": 0}, {"ncols": 200}, {"colour": "green"}, {"unit": "batch"}, {"desc": "Epoch 2/9"}],
    ids=str,
)
def test_tqdm(options):
    output = io.StringIO()
    with tqdm(total=50, file=output, mininterval=0, miniters=1, **options) as drawn:
        for step in range(1, 8):
            drawn.update()
            assert (read(output.getvalue()).step, read(output.getvalue()).total) == (step, 50)


def test_rich():
    output = io.StringIO()
    console = Console(file=output, force_terminal=True, width=100)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, auto_refresh=False) as drawn:
        task = drawn.add_task("Training", total=50)
        for step in range(1, 8):
            drawn.update(task, advance=1, refresh=True)
            assert (read(output.getvalue()).step, read(output.getvalue()).total) == (step, 50)


TRAINER = """
import torch, transformers
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)
data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 40
arguments = transformers.TrainingArguments(
    "out", max_steps=12, logging_steps=2, eval_strategy="steps", eval_steps=4, save_steps=6, report_to=[], use_cpu=True
)
trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data)
trainer.train()
trainer.evaluate()
"""

LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def validation_step(self, batch):
        pass
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
loader = lambda size: torch.utils.data.DataLoader(torch.ones(size, 1))
bar = lightning.pytorch.callbacks.TQDMProgressBar()
lightning.Trainer(max_epochs=3, callbacks=[bar], logger=False).fit(Model(), loader(6), loader(9))
"""


@pytest.mark.torch
@pytest.mark.parametrize(
    ("script", "total", "position"), [(TRAINER, 12, 12), (LIGHTNING, 6, 18)], ids=["Trainer", "Lightning"]
)
def test_a_real_run(script, total, position, tmp_path):
    output = subprocess.check_output(
        [sys.executable, "-u", "-c", script],
        stderr=subprocess.STDOUT,
        cwd=tmp_path,
        env=job_environment(TQDM_MININTERVAL=0),
    )
    reader, readings = ProgressReader(), []
    for line in output.splitlines(keepends=True):
        reader.feed(line)
        readings.append(reader.reading)
    assert (reader.reading.step, reader.reading.position, reader.reading.totals) == (total, position, (total,))
    assert {"startup", "training", "evaluation"} <= {reading.phase for reading in readings}
    positions = [reading.position for reading in readings if reading.position is not None]
    assert positions == sorted(positions)
