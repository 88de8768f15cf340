"""Counters in a line of text: `step 5`, `iter=5`, `[5/100]`, `"global_step": 5`, `5 of 9 files`."""

import re

from msgspec.structs import replace

from stallwatch.progress.numbers import INTEGER, Number, amount, whole_numbers
from stallwatch.progress.sighting import Claim, Role, Sighting
from stallwatch.progress.words import METRIC, Name, topics_of, without_digits, words_of

_MOST_WEIGHED = 4  # of the numbers on one line; weighing each against the whole line would take quadratic time
_THINGS = re.compile(r"(?:example|sample|token|file|shard|row|record|doc|document|image|line|item|chunk|byte|frame)s")
_MEASUREMENT = re.compile(r"(?i)[a-z)\]\"'][\s:=\[\"']{1,9}-?\d+\.\d")
_DECIMAL = re.compile(r"\d\.\d")
_TOTAL = re.compile(rf"(?i)(?:total|max)[_ ]?(?:step|iter)[a-z]{{0,6}}[\"']?[:=] ?({INTEGER})")
_INDEX = re.compile(rf"(?:[\[(](?P<epoch>\d{{1,6}}), +|\[ *)(?P<value>{INTEGER})[\])]|^\s*(?P<bare>{INTEGER})[:,]?\s")
_GAUGE = re.compile(r"(?i)(?:queue|util|usage|wait\b|pending|idle|retries|timeouts)[ _a-z]{0,8}[:= ]{1,3}\d")
_STEP_RATE = re.compile(r"steps?/s|s/step")
_SWITCH = re.compile(r"[=:] ?(?:True|False|None|true|false|null)\b")
_INSTRUCTION = re.compile(r"\]? ?[:.-] ?(?:[A-Za-z]+ [A-Za-z][^=:]*$|[A-Z]{3,} )")
_NOT_PROGRESS = re.compile(r"time|timestamp|ts|t|elapsed|eta|pid|seed|size|fold|line|lineno|info|debug|ms|len|length")
_MEMORY = re.compile(r"(?i)mem|ram\b|rss|disk|gpu|cpu|rank|worker|node|port|stage|channel|layer|shm")


def read_counts(text: str, has_loss: bool) -> list[Sighting]:
    """The line's epoch, and the one counter with the best claim to be its subject."""
    numbers = whole_numbers(text)
    if not numbers:
        return []
    measured = has_loss or bool(METRIC.search(text))
    named = [(number, number.name) for number in numbers if number.name and not number.name.setting]
    if not has_loss and _is_dump(text, numbers):
        return []
    epoch = next((number for number, name in named if name.claim == Claim.EPOCH), None)
    steps = [(number, name) for number, name in named if name.claim > Claim.EPOCH]
    fractions = [number for number in numbers if number.found["total"] and not number.name]
    if fractions and (epoch or measured) and not any(n.plain or (measured and not n.mentioned) for _, n in steps):
        steps = []
    if not epoch and measured and len(fractions) > 1 and _adjacent(fractions[1]):
        epoch = fractions.pop(0)

    seen: list[Sighting | None] = []
    if steps:
        best = max((name for _, name in steps), key=lambda name: (not name.mentioned, name.claim))
        alike = [number for number, name in steps if name == best]
        seen = [_named(text, number, best, numbers, has_loss, measured) for number in alike[:_MOST_WEIGHED]]
        if last := seen[-1]:
            seen += [replace(last, value=number.value) for number in alike[_MOST_WEIGHED:]]
    elif fractions:
        seen = [_fraction(text, fractions, epoch is not None, has_loss, measured)]
    elif not epoch:
        seen = [_uncounted(text, numbers, has_loss, measured) or _unfamiliar(text, numbers)]
    sightings = [sighting for sighting in seen if sighting]
    if epoch and sightings:
        for sighting in sightings:
            sighting.epoch = epoch.value
            bracketed = any(number.gap.rstrip().endswith("[") for number, _ in steps)
            guess = sighting.claim <= Claim.BATCH or bracketed or epoch.total is not None
            sighting.per_epoch = guess and sighting.claim < Claim.OPTIMIZER_STEP
        # `Epoch 4 | Steps: 64` gives the epoch's length, and only the epoch will move.
        if epoch.name and epoch.name.plain and all(not s.sure and s.name.endswith("s") for s in sightings):
            sightings = [*filter(None, [_named(text, epoch, epoch.name, numbers, has_loss, measured)]), *sightings]
    elif epoch and epoch.name and (coarse := _named(text, epoch, epoch.name, numbers, has_loss, measured)):
        finer = _unfamiliar(text, numbers) if coarse.role == "training" else None
        sightings = [coarse, finer] if finer else [coarse]
    return sightings


def _is_dump(text: str, numbers: list[Number]) -> bool:
    if any(number.found["total"] for number in numbers):
        return False
    settings = sum(bool(number.name and number.name.setting) for number in numbers)
    plurals = sum(bool(number.name and number.name.text.endswith("s")) for number in numbers)
    return "settings" in topics_of(text) or settings + len(_SWITCH.findall(text)) >= 2 or plurals >= 3


def _adjacent(number: Number) -> bool:
    return not number.gap.strip(" [](),|")


def _role(text: str, number: Number, has_loss: bool, measured: bool) -> Role | None:
    """From the nearest telling word before the number; None for chatter."""
    before = topics_of(text[: number.found.start()])
    after = "" if measured else text[number.found.end() :]
    named = number.name.claim if number.name else Claim.NONE
    if named and number.found["total"]:
        after = _GAUGE.sub("", after)
    if not has_loss and "chatter" in before + topics_of(after):
        return None
    if "reporting" in before and not (measured or number.found["total"] or named > Claim.BATCH):
        return None
    for topic in reversed(before):
        if topic == "evaluation" and not (has_loss and METRIC.search(text, 0, number.found.start())):
            return "work" if "work" in before and not measured else "evaluation"
        if topic == "training" and (measured or not {"work", "saving"} & set(before)):
            return "training"
        if topic in ("saving", "work") and not has_loss:
            return "work" if "work" in before else "saving"
    return "unlabelled"


def _named(
    text: str, number: Number, name: Name, numbers: list[Number], has_loss: bool, measured: bool
) -> Sighting | None:
    role = _role(text, number, has_loss, measured)
    if role is None:
        return None
    value, total = number.value, number.total
    # A second name for the same count may be the one that has the total.
    total = total or next((other.total for other in numbers if other.value == value and _may_lend(other, name)), None)
    if not total and name.claim > Claim.EPOCH and (has_loss or name.plain) and (stated := _TOTAL.search(text)):
        total = amount(stated[1]) if amount(stated[1]) > value or "current" in name.text else None
    sighting = Sighting(name.text, value, total, role, name.claim)
    if role in ("evaluation", "saving", "work"):
        sighting.claim, sighting.sure = Claim.NONE, name.plain or total is not None
        return sighting
    after = text[number.found.end() :]
    later = () if has_loss else topics_of(after)
    instruction = not measured and "training" not in later and _INSTRUCTION.match(after)
    if "saving" in later and (measured or instruction):
        return Sighting(name.text, value, total, "saving")
    prose = name.mentioned and name.plain and not (has_loss or (measured and _DECIMAL.search(text)))
    if prose or (instruction and name.claim > Claim.EPOCH):
        return Sighting(name.text, value, total, "work", sure=False)
    announced = role == "training" and name.plain and not after.startswith(",")
    sighting.sure = total is not None or has_loss or announced or _plainly_a_counter(text, number, name, after)
    sighting.role = "unlabelled" if "evaluation" in later and total and role != "training" else "training"
    if name.claim == Claim.BATCH and role == "unlabelled" and not has_loss:
        sighting.role = "work" if "work" in later else "unlabelled"
    return sighting


def _plainly_a_counter(text: str, number: Number, name: Name, after: str) -> bool:
    """Whether one sighting is enough, with no total and no loss to vouch for it."""
    metrics = {metric.lower() for metric in METRIC.findall(text)}
    if metrics - {"lr"} and _MEASUREMENT.search(after) and name.claim != Claim.BATCH and not name.mentioned:
        return True
    assigned = number.gap.rstrip().endswith((":", "="))
    if name.claim in (Claim.EPOCH, Claim.BATCH):
        return name.plain and not assigned and len(words_of(text[: number.found.start()])) <= 3 and "," not in after[:1]
    indented_key = assigned and text[:1].isspace() and not after.strip(" ,")
    return name.plain and not indented_key


def _may_lend(other: Number, name: Name) -> bool:
    if not other.total or name.claim == Claim.EPOCH:
        return False
    return other.name.claim > Claim.EPOCH if other.name else not _MEMORY.search(other.gap)


def _fraction(text: str, fractions: list[Number], in_epoch: bool, has_loss: bool, measured: bool) -> Sighting | None:
    number = next((number for number in fractions if not _MEMORY.search(number.gap[-14:].split("]")[-1])), None)
    if not number or (number.total and number.value > number.total):
        return None
    role = _role(text, number, has_loss, measured)
    if role is None:
        return None
    sighting = Sighting("count", number.value, number.total, role)
    later = topics_of(text[number.found.end() :])
    is_score = METRIC.search(number.gap) or number.found["total"][-1] == "B"
    if role in ("training", "unlabelled") and not is_score:
        trains = has_loss or in_epoch or role == "training" or _STEP_RATE.search(text)
        if trains or (measured and "evaluation" not in later):
            sighting.role = "unlabelled" if "evaluation" in later and not has_loss else "training"
            sighting.claim = Claim.BATCH
            return sighting
    elif role in ("training", "unlabelled") and measured:
        return None
    if role in ("training", "unlabelled"):
        sighting.role = "saving" if "saving" in later else "evaluation" if "evaluation" in later else "work"
        sighting.sure = bool({*later} & {"work", "saving", "evaluation"}) or text.startswith("[" + number.found[0])
    sighting.name = f"count:{_label(text[: number.found.start()])}"
    return sighting


def _uncounted(text: str, numbers: list[Number], has_loss: bool, measured: bool) -> Sighting | None:
    """A number with no name and no total: a line's index, or an amount of work done."""
    metric = METRIC.search(text)
    if metric and "." in text[metric.end() :] and (index := _INDEX.search(text, 0, metric.start() + 1)):
        value, epoch = amount(index["value"] or index["bare"]), int(index["epoch"]) if index["epoch"] else None
        # In the middle of a line, [3] may be a rank or a process.
        sure = not index["bare"] and not text[: index.start()].strip(" ]")
        if has_loss or "chatter" not in topics_of(text):
            return Sighting("count", value, claim=Claim.BATCH, sure=sure, epoch=epoch, per_epoch=epoch is not None)
    for number in numbers[:_MOST_WEIGHED]:
        counts_things = _THINGS.fullmatch(number.unit) or _THINGS.search(number.gap[-16:].lower())
        if counts_things or number.found["value"].endswith("B"):
            role = _role(text, number, has_loss, measured)
            if role == "unlabelled" and "work" in topics_of(text[number.found.end() :]):
                role = "work"
            if role in ("evaluation", "saving", "work") and not _MEMORY.search(number.gap) and "/s" not in number.gap:
                return Sighting(f"amount:{_label(text[: number.found.start()])}", number.value, None, role, sure=False)
    return None


def _unfamiliar(text: str, numbers: list[Number]) -> Sighting | None:
    """A count under a name of the user's own, ahead of the line's measurements. It must be seen to rise."""
    metric = METRIC.search(text)
    if not metric or not _MEASUREMENT.search(text, metric.start()):
        return None
    if {"chatter", "evaluation"} & set(topics_of(text[: metric.start()])):
        return None
    for number in numbers:
        words = words_of(number.gap)
        known = number.name or not words or _MEMORY.search(number.gap) or _NOT_PROGRESS.fullmatch(words[-1])
        if not known and number.found.end() <= metric.start() and number.found["value"][-1].isdigit():
            return Sighting(words[-1], number.value, claim=Claim.MICRO_STEP, sure=False)
    return None


def _label(text: str) -> str:
    return " ".join(words_of(without_digits(text[-60:]))[-3:])
