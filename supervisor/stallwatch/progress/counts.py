"""Counters in a line of text: `step 5`, `iter=5`, `[5/100]`, `"global_step": 5`, `5 of 9 files`."""

import re
from typing import NamedTuple

from stallwatch.progress.numbers import AMOUNT, INTEGER, amount, total_of
from stallwatch.progress.sighting import Claim, Role, Sighting
from stallwatch.progress.words import Name, claim_of, name_before, topics_of, without_digits, words_of

_NUMBER = re.compile(
    rf"(?<!\w)(?<!\d\.)(?P<value>{AMOUNT})(?P<rest>\d*(?:[eE][-+]?\d+)?)"
    rf"(?:\]?(?: {{0,12}}/ {{0,12}}| of | out of )\[?(?P<total>{AMOUNT}|\?|None|inf))?"
)
_UNIT = re.compile(r" ?([A-Za-z]{1,12}\b|%)(?! ?[=:] ?\S|/s)")
_NOT_A_COUNT = frozenset(["%", "s", "ms", "us", "sec", "secs", "seconds", "m", "min", "minutes", "h", "hours", "x"])
_THINGS = re.compile(r"(?:example|sample|token|file|shard|row|record|doc|document|image|line|item|chunk|byte|frame)s")
_METRIC = re.compile(r"(?i)loss|\bacc|accuracy|reward|return|\blr\b|ppl|perplexity|rmse|auc\b|\bl2\b|error[:=]|nll")
_TOTAL = re.compile(rf"(?i)(?:total|max)[_ ](?:step|iter)[a-z]{{0,6}}[\"']?[:=] ?({INTEGER})")
_INDEX_END = re.compile(r"(?:^|\s)\[?$")
_SWITCH = re.compile(r"[=:] ?(?:True|False|None|true|false|null)\b")
_INSTRUCTION = re.compile(r"\]? ?[:.-] ?[A-Za-z]+ [A-Za-z][^=:]*$")
_MEMORY = re.compile(r"(?i)mem|ram\b|rss|disk|gpu|cpu|rank|worker|node|port|stage|channel|layer|shm")


class _Number(NamedTuple):
    found: re.Match[str]
    gap: str  # the text since the number before
    name: Name | None
    unit: str

    @property
    def value(self) -> int:
        return amount(self.found["value"])

    @property
    def total(self) -> int | None:
        return total_of(self.found["total"])


def read_counts(text: str, has_loss: bool) -> list[Sighting]:
    """The line's epoch, and the one counter with the best claim to be its subject."""
    numbers = _whole_numbers(text)
    if not numbers:
        return []
    measured = has_loss or bool(_METRIC.search(text))
    named = [(number, number.name) for number in numbers if number.name and not number.name.setting]
    if not has_loss and _is_dump(text, numbers):
        return []
    epoch = next((number for number, name in named if name.claim == Claim.EPOCH), None)
    steps = [(number, name) for number, name in named if name.claim > Claim.EPOCH]
    fractions = [number for number in numbers if number.found["total"] and not number.name]
    if fractions and (epoch or measured) and not any(name.plain or measured for _, name in steps):
        steps = []
    if not epoch and measured and len(fractions) > 1 and _adjacent(fractions[1]):
        epoch = fractions.pop(0)

    seen: list[Sighting | None] = []
    if steps:
        best = max((name for _, name in steps), key=lambda name: (not name.mentioned, name.claim))
        seen = [_named(text, number, name, numbers, has_loss, measured) for number, name in steps if name == best]
    elif fractions:
        seen = [_fraction(text, fractions, epoch is not None, has_loss, measured)]
    elif not epoch:
        seen = [_uncounted(text, numbers, has_loss, measured)]
    sightings = [sighting for sighting in seen if sighting]
    if epoch and sightings:
        for sighting in sightings:
            sighting.epoch = epoch.value
            bracketed = any(number.gap.rstrip().endswith("[") for number, _ in steps)
            guess = sighting.claim <= Claim.BATCH or bracketed or epoch.total is not None
            sighting.per_epoch = guess and sighting.claim < Claim.OPTIMIZER_STEP
    elif epoch and epoch.name and (sighting := _named(text, epoch, epoch.name, numbers, has_loss, measured)):
        sightings = [sighting]
    return sightings


def _whole_numbers(text: str) -> list[_Number]:
    numbers = []
    end = 0
    for found in _NUMBER.finditer(text):
        gap, end = text[max(end, found.start() - 48) : found.start()], found.end()
        value = found["value"]
        if found["rest"] or ("." in value and value[-1].isdigit() and not found["total"]):
            continue
        unit = after[1] if (after := _UNIT.match(text, end)) else ""
        if unit in _NOT_A_COUNT or (gap.endswith("-") and not claim_of(unit)):
            continue
        name = None if "." in value and value[-1].isdigit() or value[-1] == "B" else name_before(gap)
        if not name and (claim := claim_of(unit)) and (text[end] != " " or unit.endswith("s")):
            every = gap.rstrip().lower().endswith(("every", "for", "past", "first", "last", "in", "over"))
            name = Name(unit.lower(), claim, plain=False, mentioned=True, setting=every)
        numbers.append(_Number(found, gap, name, unit))
    return numbers


def _is_dump(text: str, numbers: list[_Number]) -> bool:
    if any(number.found["total"] for number in numbers):
        return False
    settings = sum(bool(number.name and number.name.setting) for number in numbers)
    return "settings" in topics_of(text) or settings + len(_SWITCH.findall(text)) >= 2


def _adjacent(number: _Number) -> bool:
    return not number.gap.strip(" [](),|")


def _role(text: str, number: _Number, has_loss: bool, measured: bool) -> Role | None:
    """From the nearest telling word before the number; None for chatter."""
    before = topics_of(text[: number.found.start()])
    if not has_loss and "chatter" in (before if measured else topics_of(text)):
        return None
    for topic in reversed(before):
        if topic == "evaluation" and not (has_loss and _METRIC.search(text, 0, number.found.start())):
            return "work" if "work" in before and not measured else "evaluation"
        if topic == "training" and (measured or not {"work", "saving"} & set(before)):
            return "training"
        if topic in ("saving", "work") and not has_loss:
            return "work" if "work" in before else "saving"
    return "unlabelled"


def _named(
    text: str, number: _Number, name: Name, numbers: list[_Number], has_loss: bool, measured: bool
) -> Sighting | None:
    role = _role(text, number, has_loss, measured)
    if role is None:
        return None
    value, total = number.value, number.total
    # A second name for the same count may be the one that has the total.
    total = total or next((other.total for other in numbers if other.value == value and _may_lend(other, name)), None)
    if not total and name.claim > Claim.EPOCH and (stated := _TOTAL.search(text)):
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
    if (name.mentioned and not measured and name.plain) or (instruction and name.claim > Claim.EPOCH):
        return Sighting(f"'{name.text}' in prose", value, total, "work", sure=False)
    indented_key = text[:1].isspace() and not after.strip(" ,") and number.gap.rstrip().endswith((":", "="))
    lone_epoch = name.claim == Claim.EPOCH and number.gap.rstrip().endswith((":", "="))
    likely = name.plain and not indented_key and not lone_epoch
    sighting.sure = likely or total is not None or (has_loss or (measured and not name.mentioned and "." in text))
    sighting.role = "unlabelled" if "evaluation" in later and total and role != "training" else "training"
    if name.claim == Claim.BATCH and role == "unlabelled" and not has_loss:
        sighting.role = "work" if "work" in later else "unlabelled"
    return sighting


def _may_lend(other: _Number, name: Name) -> bool:
    if not other.total or name.claim == Claim.EPOCH:
        return False
    return other.name.claim > Claim.EPOCH if other.name else not _MEMORY.search(other.gap)


def _fraction(text: str, fractions: list[_Number], in_epoch: bool, has_loss: bool, measured: bool) -> Sighting | None:
    number = next((number for number in fractions if not _MEMORY.search(number.gap[-14:].split("]")[-1])), None)
    if not number or (number.total and number.value > number.total):
        return None
    role = _role(text, number, has_loss, measured)
    if role is None:
        return None
    sighting = Sighting("count", number.value, number.total, role)
    later = topics_of(text[number.found.end() :])
    is_score = _METRIC.search(number.gap) or number.found["total"][-1] == "B"
    if role in ("training", "unlabelled") and not is_score:
        if has_loss or in_epoch or role == "training" or (measured and "evaluation" not in later):
            sighting.role = "unlabelled" if "evaluation" in later and not has_loss else "training"
            sighting.claim = Claim.BATCH
            return sighting
    elif role in ("training", "unlabelled") and measured:
        return None
    if role in ("training", "unlabelled"):
        sighting.role = "saving" if "saving" in later else "evaluation" if "evaluation" in later else "work"
        sighting.sure = bool(later) or text.startswith("[" + number.found[0])
    sighting.name = f"count '{_label(text[: number.found.start()])}'"
    return sighting


def _uncounted(text: str, numbers: list[_Number], has_loss: bool, measured: bool) -> Sighting | None:
    """A number with no name and no total: a line's index, or an amount of work done."""
    first = numbers[0]
    head, after = text[: first.found.start()], text[first.found.end() :]
    if measured and not first.name and "." in after and _INDEX_END.search(head) and not _METRIC.search(head):
        bracketed = head.endswith("[") and after.startswith("]")
        if bracketed or not head.strip(" ["):
            return Sighting("line index", first.value, claim=Claim.BATCH, sure=bracketed)
    for number in numbers:
        counts_things = _THINGS.fullmatch(number.unit) or _THINGS.search(number.gap[-16:].lower())
        if counts_things or number.found["value"].endswith("B"):
            role = _role(text, number, has_loss, measured)
            if role == "unlabelled" and "work" in topics_of(text[number.found.end() :]):
                role = "work"
            if role in ("evaluation", "saving", "work") and not _MEMORY.search(number.gap) and "/s" not in number.gap:
                return Sighting(
                    f"amount '{_label(text[: number.found.start()])}'", number.value, None, role, sure=False
                )
    return None


def _label(text: str) -> str:
    return " ".join(words_of(without_digits(text[-60:]))[-3:])
