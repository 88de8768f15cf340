"""Rewrites the ways in which logs spell a counter into the plain one: a name, then a number."""

import re

_PUNCTUATION = str.maketrans("\xa0\u202f\uff1a\uff0c\uff08\uff09\u2192", "  :,():")
_WRAPPED = re.compile(r"\b(?:[Tt]ensor|[Aa]rray|np\.[a-z]{3,5}\d\d)\(([\w.+-]{1,24})(?:,[^()]{0,80})?\)")
_FLOAT_STEP = re.compile(r"((?:global_|(?<![\w/]))step[\"']?[:=] ?)(\d{1,12}\.0+|\d\.\d{1,9}e\+0\d)(?![\w.])")
_CHINESE = {
    "训练": "train", "验证": "validation", "测试": "test", "损失": "loss", "步数": "step", "步": "step",
    "迭代": "iteration", "批次": "batch", "轮次": "epoch", "轮": "epoch",
}  # fmt: skip
_CHINESE_WORD = re.compile(
    r"(?:第 ?(\d{1,12}(?:/\d{1,12})?) ?[个次]?)?(" + "|".join(_CHINESE) + ")(?![骤询])(?:次数|值)?"
)
# Counters whose usual reading would be wrong: StyleGAN's tick is no heartbeat, and WeNet's fraction is EPOCH/STEP.
_TICK = re.compile(r"^tick (\d+) +kimg .*")
# An "iteration" with its batches after it is an epoch: `Iter[3] Batch[100]`, `Iter: 3 [900/8000 (11%)]`.
_OUTER_ITERATION = re.compile(r"Iter(?=\[\d+\] Batch ?\[|: \d+ \[\d+/\d+ \()")
_BARE_EPOCH = re.compile(r"(?<=\bTrain): (?=\d{1,6} \[ {0,12}\d{1,12}/\d)")  # timm's `Train: 4 [5/10 ( 50%)]`
_HYPHENATED = re.compile(r"(?<![\w/.-])(Step|Iter|Iteration|Epoch)-(?=\d{1,12}[:, ])")
_UPDATES = re.compile(r"\bUp\. (?=\d)")
_STEP_BEFORE_LOSS = re.compile(r"(?<=[Ll]oss) (\d{1,12}) (?=\d{1,6}\.\d)")
_LETTERED_EPOCH = re.compile(r"\bE([:=] {0,8}\d{1,9}[\s|,]{1,12})([BIS])(?=[:=] {0,8}[\d,]{1,16}(?![\d.]))")
_LETTERS = {"B": "batch", "I": "iteration", "S": "step"}
_EPOCH_AND_STEP = re.compile(r"DEBUG TRAIN Batch (\d+)/(\d+) (?=loss)")


def respell(text: str) -> str:
    """Undo what happens to a count on its way to the log: `Array(42, dtype=int32)`, `42.0`, `step -> 42`, `第42步`."""
    if not text.isascii():
        text = _CHINESE_WORD.sub(lambda found: f" {_CHINESE[found[2]]} {found[1] or ''} ", text.translate(_PUNCTUATION))
    if "(" in text:
        text = _WRAPPED.sub(r"\1", text)
    if "step" in text and "loss" in text and "%|" not in text:  # a bar rounds what it shows beside its count
        text = _FLOAT_STEP.sub(lambda found: f"{found[1]}{round(float(found[2]))}", text)
    if "DEBUG" in text:
        text = _EPOCH_AND_STEP.sub(r"train epoch \1 batch \2 ", text)
    if "-" in text:
        text = _HYPHENATED.sub(r"\1 ", text)
    if "Train: " in text:
        text = _BARE_EPOCH.sub(" epoch ", text)
    if "Iter" in text:
        text = _OUTER_ITERATION.sub("epoch", text)
    if "E" in text:
        text = _LETTERED_EPOCH.sub(lambda found: f"epoch{found[1]}{_LETTERS[found[2]]}", _UPDATES.sub("update ", text))
    if text.startswith(("Train loss ", "Loss ", "loss ")):
        text = _STEP_BEFORE_LOSS.sub(r" step \1 loss ", text, count=1)
    return _TICK.sub(r"iteration \1", text).replace(" -> ", ": ").replace("-> ", ": ").replace(" => ", ": ")
