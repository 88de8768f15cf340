"""Circumstances of a hang that make its advice specific."""

import math
import re

from stallwatch.diagnosis.hang_view import HangView, RankGroup
from stallwatch.diagnosis.verdict import sentence
from stallwatch.model.frames import name_of, saves
from stallwatch.model.progress import ProgressState
from stallwatch.model.ranks import name_ranks

MAX_EPOCHS = 20
SHORTEST_EPOCH = 5

_ZERO3 = re.compile(
    r"zero[-_ ]?3|zero[-_ ]?(?:stage|optimization\w*)?\W{1,9}(?:stage\W{1,4})?3\b|stage3|partition_parameters\.py"
    r"|zero_pp_rank_\d+_mp_rank_\d+_model_states|parameter offload: total persistent",
    re.IGNORECASE,
)
_LOADS_BATCH = re.compile("load_?micro_?batch", re.IGNORECASE)
_STAGE_CALLS = (
    (_LOADS_BATCH, "is in LoadMicroBatch"),
    (re.compile("recv_?(?:activation|forward)", re.IGNORECASE), "waits for activations from the stage before it"),
    (re.compile("recv_?(?:grad|backward)", re.IGNORECASE), "waits for gradients from the stage after it"),
    (re.compile("send_?(?:activation|forward)", re.IGNORECASE), "waits to send activations to the stage after it"),
    (re.compile("send_?(?:grad|backward)", re.IGNORECASE), "waits to send gradients to the stage before it"),
)


def at_epoch_end(reading: ProgressState) -> bool:
    """Whether the step divides the total as the end of an epoch would. The rank that prints may be a batch short."""
    if not reading.step or not reading.total:
        return False
    if reading.resets:
        return reading.step >= reading.total - 1
    epochs = (math.gcd(step, reading.total) for step in (reading.step, reading.step + 1))
    return any(length >= SHORTEST_EPOCH and reading.total // length <= MAX_EPOCHS for length in epochs)


def batch_size_retry(view: HangView) -> str | None:
    """Return advice if the training loop began again with more steps, as it does with a smaller batch."""
    reading = view.evidence.reading
    searching = any(f.file.endswith("accelerate/utils/memory.py") for group in view.groups for f in group.frames)
    fix = "turn auto_find_batch_size off and set a batch size that fits"
    if len(reading.totals) >= 2 and not reading.step:
        before, after = reading.totals[-2:]
        doubled = after > before and abs(after - 2 * before) <= max(1, before // 50)
        if doubled or (searching and after > before):
            change = f"The bar's total {'doubled' if doubled else 'grew'} from {before} to {after}"
            retried = "retried with a smaller batch" + (" on some ranks only" if view.size > 1 else "")
            if searching:
                return f"{change}, which suggests that auto_find_batch_size {retried}: {fix}."
            return f"{change}. If auto_find_batch_size is on, it may have {retried}: {fix}."
    preparing = [any(name_of(frame) == "prepare" for frame in group.frames) for group in view.groups]
    if searching and any(preparing) and not all(preparing):
        return f"Some ranks set training up again, as auto_find_batch_size does when one runs out of memory: {fix}."
    return None


def sharded_save(view: HangView) -> list[str]:
    """Return advice for a hang in a DeepSpeed save."""
    if not any(saves(group.frames) for group in view.groups) and view.evidence.reading.phase != "saving":
        return []
    process = view.ranks[0].process if view.ranks else None
    parts = [frame.file for group in view.groups for frame in group.frames] + view.evidence.usable_weights
    if process:
        parts += [" ".join(process.command), *(f"{k}={v}" for k, v in process.environment.items() if "ZERO" in k)]
    text = "\n".join((*parts, view.evidence.log))
    fix = "setting stage3_gather_16bit_weights_on_model_save to true in the DeepSpeed config has cured this for others"
    if _ZERO3.search(text):
        return [f"Under ZeRO-3, {fix}."]
    launched = any("deepspeed" in part for other in view.processes for part in other.command)
    return [f"If this is ZeRO-3, {fix}."] if launched or re.search(r"deepspeed|global_step\d", text, re.I) else []


def pipeline_waits(view: HangView) -> list[str]:
    """Say which pipeline stage waits for which."""
    placed = [(group, text) for group in view.groups if (text := _stage_call(group))]
    if not placed:
        return []
    stages = {int(rank): stage for rank, stage in re.findall(r"RANK=(\d{1,7}) STAGE=(\d+)", view.evidence.log)}
    if view.size == 2:
        stages = {0: "0", 1: "1"}

    def stage_of(group: RankGroup) -> str:
        numbers = {stages.get(rank) for rank in group.ranks}
        known = len(numbers) == 1 and None not in numbers
        ranks = name_ranks(group.ranks)
        return f"stage {numbers.pop()} ({ranks})" if known else f"the stage on {ranks}"

    holders = view.awaited or [
        group for group, _ in placed if any(_LOADS_BATCH.search(f.function) for f in group.frames)
    ]
    held = [group for group in view.waiting if group not in holders]
    if len(holders) == len(held) == 1:
        doing = _stage_call(holders[0]) or holders[0].doing()
        return [sentence(f"{stage_of(held[0])} waits for {stage_of(holders[0])}, which {doing}")]
    return [sentence("; ".join(f"{stage_of(group)} {text}" for group, text in placed[:4]))]


def _stage_call(group: RankGroup) -> str | None:
    return next((text for f in group.frames for pattern, text in _STAGE_CALLS if pattern.search(f.function)), None)
