"""Jobs for the rescue's benchmarks: `rescue_job.py trainer|lightning large|cost|gpt2 [plain]`.

large: over 10 GB of state on a GPU. Rank 1 hangs after step 3; it prints a checksum there, and on resuming.
cost: prints the CPU time that the training thread spends in the hook, and fails if that waits for the GPU.
  Its model has dropout and 50 BatchNorm layers, whose buffers are copied at each step; with `plain`, LayerNorm.
  Alone, it goes on with PAIRS pairs of steps, of which one has the rescue on, and prints their difference.
  With TAKE_TURNS, it makes a file `ready-RANK` once it has warmed up, and waits for a file `go`.
gpt2: a small GPT-2, whose final weights are printed.
"""

import collections
import contextlib
import itertools
import os
import random
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/rescue/jobs"))
import faults
import torch

framework, kind = sys.argv[1:3]
device = "cuda" if torch.cuda.is_available() else "cpu"
world = int(os.environ.get("WORLD_SIZE", 1))
WARM = 20
TIMED = range(WARM + 4, WARM + 44)
PAIRS = int(os.environ.get("PAIRS", 90)) if world == 1 else 0  # ranks that share a card disturb each other's pace
STEPS = {"large": 4, "cost": TIMED.stop + 2 * PAIRS + 1, "gpt2": 16}[kind]
WIDTH = 32 if device == "cpu" else 8192 if kind == "large" else 1024
torch.manual_seed(0)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        depth = 4 if kind == "large" else 50
        norm = torch.nn.LayerNorm if "plain" in sys.argv else torch.nn.BatchNorm1d
        layers = [(torch.nn.Linear(WIDTH, WIDTH), norm(WIDTH), torch.nn.Tanh()) for _ in range(depth)]
        self.layers = torch.nn.Sequential(*(part for layer in layers for part in layer))
        frozen = (torch.nn.Parameter(torch.randn(WIDTH, WIDTH), False) for _ in range(26 * (kind == "large")))
        self.frozen = torch.nn.ParameterList(frozen)

    def forward(self, rows):
        if kind == "cost":
            cost.pad()
            rows = torch.nn.functional.dropout(rows, 0.1)  # so that the random state changes, as in most jobs
        return {"loss": (self.layers(rows) - rows).square().mean()}


class Cost:
    """Times the hook's calls in the TIMED steps, and after those turns the rescue on and off."""

    def __init__(self):
        self.spent, self.pads, self.timers = [], [], contextlib.ExitStack()
        dice = random.Random(0)  # a fixed order could fall in with something that the job does every few steps
        self.is_on = [each for _ in range(PAIRS) for each in dice.sample([True, False], 2)]
        self.keeper = self.kept = None

    def at_step(self, step):
        self.spent.append(collections.defaultdict(float))
        if step == WARM:
            self.keeper = hook("rescue.keeper")
            self.kept = self.keeper.current
            self.wait_for_turn()
            self.start_timers()
        elif step >= TIMED.stop:
            self.timers.close()
            self.keeper.current = self.kept if [*self.is_on, True][step - TIMED.stop] else None
        if step == STEPS - 1:
            assert not self.kept.problem, self.kept.problem  # a rescue that has given up costs nothing
            generator = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
            assert hook("rescue.randomness").capture()[device] == bytes(generator.tolist())

    def wait_for_turn(self):
        if os.environ.get("TAKE_TURNS"):
            synchronize()
            Path(f"ready-{faults.rank()}").touch()
            while not Path("go").exists():
                time.sleep(0.1)

    def pad(self):
        """Bring the step to about 50 ms on the device, and note when the padding began and ended there."""
        began = now()
        if device == "cuda":
            torch.cuda._sleep(int(45e-3 * 1.98e9))
        self.pads.append((began, now()))

    def start_timers(self):
        if framework == "trainer":
            rescue = [(hook("rescue.transformers"), "_before"), (hook("rescue.transformers"), "_after")]
            rescue.append((self.kept, "after_backward"))
        else:
            rescue = [(hook("rescue.lightning"), "_before")]
        warnings = [(hook("lockstep"), "_safely"), (hook("optimizers"), "_count")]
        for part, places in (("rescue", rescue), ("warnings", warnings)):
            for owner, name in places:
                timed = self.timed(getattr(owner, name), part)
                self.timers.enter_context(hook("rescue.adapter").replaced(owner, name, timed))

    def timed(self, function, part):
        def measured(*args):
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            start = time.thread_time()
            function(*args)
            seconds = time.thread_time() - start
            self.spent[-1][part] += seconds
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")

        return measured

    def report(self):
        synchronize()
        spent, pads = self.spent[TIMED.start : TIMED.stop], list(itertools.pairwise(self.pads))
        in_all = 1e3 * statistics.median(sum(each.values()) for each in spent)
        rescue = 1e3 * statistics.median(each["rescue"] for each in spent)
        step = statistics.median(milliseconds(this[0], following[0]) for this, following in pads[TIMED.start :])
        line = f"{in_all:.3f} ms in the hook, {rescue:.3f} for the rescue, of a {step:.1f} ms step"
        if PAIRS:
            # The padding is left out, since its length follows the device's clock rate.
            rests = [milliseconds(this[1], following[0]) for this, following in pads[TIMED.stop :]]
            signed = [rest if is_on else -rest for rest, is_on in zip(rests, self.is_on, strict=True)]
            added, error = estimate([a + b for a, b in zip(signed[::2], signed[1::2], strict=True)])
            line += f"; it adds {added:.3f} ms (standard error {error:.3f}, {PAIRS} pairs)"
        if faults.rank() == 0:
            print(f"\nweights unread; {line}", flush=True)
            Path("reported").touch()
        while not Path("reported").exists():  # NCCL fails a rank whose peer leaves first
            time.sleep(0.05)


def estimate(differences):
    """Return the mean of the middle half, which a few slow steps do not move, and its bootstrapped standard error."""

    def middle(values):
        quarter = len(values) // 4
        return statistics.fmean(sorted(values)[quarter : len(values) - quarter])

    dice = random.Random(0)
    resampled = [middle(dice.choices(differences, k=len(differences))) for _ in range(500)]
    return middle(differences), statistics.stdev(resampled)


def hook(name):
    return sys.modules[f"stallwatch_hook.{name}"]


def now():
    """Mark a moment on the device, whose steps may lag behind the host's."""
    if device == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def milliseconds(first, last):
    return 1e3 * (last - first) if device == "cpu" else first.elapsed_time(last)


def synchronize():
    if device == "cuda":
        torch.cuda.synchronize()


def at_step(step, model, optimizer):
    if kind == "large" and step == 3 and faults.rank() == 1:
        state = [*model.parameters(), *(each for entry in optimizer.state.values() for each in entry.values())]
        total = sum(int(each.detach().reshape(-1).view(torch.int32).sum()) for each in state)
        print(f"\nstate {sum(each.nbytes for each in state) / 1e9:.1f} GB, checksum {total}", flush=True)
    if kind == "cost":
        cost.at_step(step)
    faults.strike("forward", step)


def run_trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class Observed(Trainer):
        def training_step(self, *args, **kwargs):
            at_step(self.state.global_step, self.model, self.optimizer)
            return super().training_step(*args, **kwargs)

    if kind == "gpt2":
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8000, n_embd=512, n_layer=4, n_head=8))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(8000, (512, 256))]
    else:
        with torch.device(device):
            model = Net()
        data = [{"rows": row} for row in torch.randn(16 * STEPS, WIDTH)]
    arguments = TrainingArguments(
        "run", max_steps=STEPS, save_strategy="no", report_to="none", ddp_find_unused_parameters=False,
        disable_tqdm=kind == "cost",
    )  # fmt: skip
    Observed(model, arguments, train_dataset=data).train()
    return model


def run_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            with torch.device(device):
                self.net = Net()

        def training_step(self, rows, _):
            at_step(self.global_step, self, self.trainer.optimizers[0])
            return self.net(rows)["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.net.layers.parameters(), 1e-3)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}]

    model = Module()
    nodes = world if device == "cuda" else 1
    saver = lightning.pytorch.callbacks.ModelCheckpoint("run", every_n_train_steps=10**6)
    trainer = lightning.Trainer(
        devices=world // nodes, num_nodes=nodes, strategy="ddp" if world > 1 else "auto", max_steps=STEPS,
        callbacks=[saver], logger=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(32 * STEPS, WIDTH), 8))
    return model


cost = Cost()
trained = run_trainer() if framework == "trainer" else run_lightning()
if kind == "cost":
    cost.report()
elif kind == "gpt2":
    faults.report(trained)
