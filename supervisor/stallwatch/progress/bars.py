"""Progress bars: tqdm's, and whatever else draws a bar beside a count."""

import re

from stallwatch.progress.numbers import AMOUNT, INTEGER, amount, total_of
from stallwatch.progress.sighting import Claim, Role, Sighting
from stallwatch.progress.words import claim_of, topics_of, without_digits, words_of

_CLOCK = re.compile(
    r" \[(?P<elapsed>(?:\d{1,4}:)?\d\d:\d\d)(?=[<,\]])(?P<stats>(?:[^\[\]]|\[[^\[\]]{0,80}\]){0,600})\]?"
)
_TQDM_COUNT = re.compile(
    rf"(?:(?<!\d)\d{{1,3}}% ?(?:\|[^|]{{0,400}}\|)? *)?(?<![\w.])(?P<value>{AMOUNT})"
    rf"(?:/(?P<total>{AMOUNT}|\?))? ?(?P<unit>[A-Za-z]{{0,12}})$"
)
_DRAWING = re.compile(r"[━█▉▊▋▌▍▎▏░▒▓■□╸╺][━█▉▊▋▌▍▎▏░▒▓■□╸╺─ ]{3,}|─{8,}(?= +\d+/)|[\[|][=#>.\- ]{10,200}[\]|]")
_FRACTION = re.compile(rf"(?<![\w./:])(?P<value>{AMOUNT})(?: ?/ ?| of )(?P<total>{AMOUNT}|\?|Unknown|--)(?![\d/])")
_PERCENT = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d{1,2})?) ?%")
_RATE = re.compile(r"(?<![\d.])(\d{1,9}(?:\.\d{1,9})?) ?(?:(ms|us|s)/[a-z]|[A-Za-z]{0,12}/s\b)")
_UNIT = re.compile(r"([A-Za-z]{1,12})/s\b|\ds/([A-Za-z]{1,12})")
_EPOCH = re.compile(rf"(?i)\bep(?:och)?[\s:=#\[(]{{0,6}}({INTEGER})(?![.\d])|^\s*(\d{{1,6}})(?:/\d+\s|\|\d)")
_EPOCH_LABEL_END = re.compile(r"(?i)epoch[\s:\[]{0,6}$")
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6}
_NEUTRAL = frozenset(["progress", "running", "working", "total", "overall", "rank", "default", "info", "processing"])


def split_bar(text: str, has_loss: bool, nested: bool) -> tuple[Sighting | None, str] | None:
    """If the line draws a bar: its counter, unless it only counts time or tries, and the text that follows it."""
    if clock := _CLOCK.search(text):
        head = text[: clock.start()]
        start = max(0, head.rfind("%") - 3) if "%" in head else max(0, len(head) - 60)
        if count := _TQDM_COUNT.search(head, max(start, len(head) - 500)):
            label = head[: count.start()]
            bar = _bar(label, count, f"{count['unit']}/s" if count["unit"] else "", clock["stats"], has_loss)
            if bar:
                bar.nested = nested
                bar.fresh = bar.value == 0 and clock["elapsed"] == "00:00"
            return bar, text[clock.end() :]
    if not (drawing := _DRAWING.search(text)):
        return None
    head, rest = text[: drawing.start()], text[drawing.end() :]
    if (count := _FRACTION.search(rest, 0, 40)) and not re.search("[a-z]{3}", rest[: count.start()]):
        return _bar(head, count, "", rest[count.end() :], has_loss), ""
    counts = list(_FRACTION.finditer(head))
    if counts and not _EPOCH_LABEL_END.search(head[: counts[-1].start()][-20:]):
        return _bar(head[: counts[-1].start()], counts[-1], "", rest, has_loss), ""
    if not has_loss and (percent := _PERCENT.search(text)) and "chatter" not in topics_of(text):
        return Sighting("percent bar", round(float(percent[1]) * 100), 10000, "work", bar=True, sure=False), ""
    return None


def _bar(label: str, count: re.Match[str], unit: str, stats: str, has_loss: bool) -> Sighting | None:
    label = label[-200:]
    named = _UNIT.search(unit or stats)
    unit = (named[1] or named[2]) if named else "it"
    topics = [topic for topic in topics_of(label) if topic != "settings"]
    if ("chatter" in topics and not has_loss) or unit in ("s", "sec", "seconds"):
        return None
    words = words_of(label)
    epoch = _EPOCH.search(label)
    bar = Sighting("bar", amount(count["value"]), total_of(count["total"]), claim=Claim.STEP, bar=True)
    if epoch:
        bar.epoch, bar.per_epoch = int(amount(epoch[1] or epoch[2])), True
    in_bytes = unit.endswith("B") or "B" in count[0] or stats.lstrip().startswith(("MB", "GB", "kB"))
    bar.role = _role(words, [topic for topic in topics if topic != "chatter"], unit, has_loss or bool(epoch), in_bytes)
    if bar.role in ("training", "unlabelled"):
        counts_epochs = Claim.EPOCH in map(claim_of, [unit, *words]) and not epoch
        if counts_epochs or (bar.epoch and abs(bar.epoch - bar.value) <= 1 and f"/{bar.total}" in label):
            bar.name, bar.role, bar.claim, bar.epoch, bar.per_epoch = "epoch bar", "training", Claim.EPOCH, None, False
    else:
        bar.name = f"bar '{' '.join(without_digits(label).strip(' :|').split())[-60:]}'"
        # A label of the user's own may yet prove to be the training bar's.
        bar.claim = Claim.STEP if bar.role == "work" and not topics and not in_bytes else Claim.NONE
    if (rate := _RATE.search(stats)) and float(rate[1]):
        bar.step_seconds = float(rate[1]) * _SECONDS[rate[2]] if rate[2] else 1 / float(rate[1])
    return bar


def _role(words: list[str], topics: list[str], unit: str, trains: bool, in_bytes: bool) -> Role:
    if "evaluation" in topics and not ("work" in topics or (trains and "training" in topics)):
        return "evaluation"
    if "saving" in topics and "work" not in topics:
        return "saving"
    plain = all(word in _NEUTRAL or claim_of(word) for word in words)
    if in_bytes or ("work" in topics and not (trains and plain) and (not trains or "loss" not in words)):
        return "work" if in_bytes or not trains or "finding" in words else "training"
    if (
        trains
        or "training" in topics
        or any(claim_of(word) >= Claim.ITERATION for word in [*words, unit[:-1], unit[:4]] if word != "it")
    ):
        return "training"
    return "unlabelled" if plain and claim_of(unit) else "work"
