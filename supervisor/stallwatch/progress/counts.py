"""Finds counters in a line of text: `step 5`, `iter=5`, `[5/100]`, `"global_step": 5`, `5 of 9 files`."""

import re

from msgspec.structs import replace

from stallwatch.progress.counter import MAX_STAGES, CounterMatch
from stallwatch.progress.numbers import INTEGER, Number, amount, find_integers
from stallwatch.progress.words import METRIC, Priority, Role, topics_of, without_digits, words_of

_MAX_WEIGHED = 4  # of the numbers on one line; weighing each against the whole line would take quadratic time
_THINGS = re.compile(r"(?:example|sample|token|file|shard|row|record|doc|document|image|line|item|chunk|byte|frame)s")
_MEASUREMENT = re.compile(r"(?i)[a-z)\]\"'][\s:=\[\"']{1,9}-?\d+\.\d")
_DECIMAL = re.compile(r"\d\.\d")
_TOTAL = re.compile(rf"(?i)(?:total|max)[_ ]?(?:step|iter)[a-z]{{0,6}}[\"']?[:=] ?({INTEGER})")
_INDEX = re.compile(
    rf"(?:[\[(](?P<epoch>\d{{1,6}}), +|\[#? *)(?P<value>{INTEGER})(?:[\])]| \| )|^\s*#?(?P<bare>{INTEGER})[:,]?\s"
)
# With no word at all: a count after its epoch, beside its share of the whole, or between the losses and the rate.
_WORDLESS = re.compile(
    rf"^\[ {{0,4}}\d{{1,6}}\] {{1,12}}({INTEGER}) \|{{1,2}} \w{{1,20}}: \d+\.\d|"
    rf"^\s*({INTEGER}) \(\d{{1,3}}\.\d+%\) +\d|\(({INTEGER}) \d{{1,3}}%\) \d+\.\d"
    r"|\[(?:-?\d+\.[\de-]+, ){0,12}(\d{1,12}), (?:0\.00\d+|\d(?:\.\d+)?e-0\d)\]$"
)
_IN_BRACKETS = re.compile(rf"\]? ?[\[(] *({INTEGER})[\])]")
_GAUGE = re.compile(r"(?i)(?:queue|util|usage|wait\b|pending|idle|retries|timeouts)[ _a-z]{0,8}[:= ]{1,3}\d")
_FIGURE_THEN_BRACKET = re.compile(r"\d\.\d+ ?\($")
_SCORE_THEN_BRACKET = re.compile(r"(?i)acc(?:uracy)?(?:@\d)?[:= ]{1,3}[\d.]{1,12}%? ?\($")
_RULES = re.compile(r"[-=*#]{3}.*[-=*#]{3}")
_SHARE = re.compile(r"\d{1,3}%")
_STEP_RATE = re.compile(r"steps?/s|s/step")
_SWITCH = re.compile(r"[=:] ?(?:True|False|None|true|false|null)\b")
_INSTRUCTION = re.compile(r"\]? ?[:.-] ?(?:[A-Za-z]+ [A-Za-z][^=:]*$|[A-Z]{3,} )")
_NOT_PROGRESS = re.compile(
    r"time(?:stamp)?|ts?|elapsed|eta|pid|seed|size|fold|run|line(?:no)?|info|debug|ms|len(?:gth)?"
)
_MEMORY = re.compile(r"(?i)mem|ram\b|rss|disk|gpu|cpu|rank|worker|node|port|stage|channel|layer|shm")


class CountParser:
    """Finds the counters on one line that is no progress bar."""

    def __init__(self, text: str, has_loss: bool) -> None:
        self._text, self._has_loss, self._numbers = text, has_loss, find_integers(text)
        self._has_metric = has_loss or bool(self._numbers and METRIC.search(text))
        self._scores = [each for each in self._numbers if has_loss and _is_score(each)]

    def parse(self) -> list[CounterMatch]:
        """Return the line's main counter, with its epoch if the line has one."""
        if not self._numbers or (not self._has_loss and self._lists_settings()):
            return []
        epoch, steps, fractions = self._candidates()
        if steps:
            found = self._best_named(steps)
        elif fractions:
            found = [self._fraction(fractions, epoch is not None)]
        else:
            found = [] if epoch else [self._index() or self._amount() or self._unfamiliar() or self._wordless()]
        matches = list(filter(None, found))
        for match in matches:
            match.per_epoch |= bool(fractions and not steps and self._scores)  # a running score is of one epoch
        return self._with_epoch(matches, epoch, steps) if epoch else matches

    def _lists_settings(self) -> bool:
        if any(number.found["total"] for number in self._numbers):
            return False
        settings = sum(number.name.setting for number in self._numbers) + len(_SWITCH.findall(self._text))
        plurals = sum(number.name.text.endswith("s") for number in self._numbers)
        return "settings" in topics_of(self._text) or settings >= 2 or plurals >= 3

    def _candidates(self) -> tuple[Number | None, list[Number], list[Number]]:
        """Sort the numbers into the epoch, the named counts and the unnamed fractions."""
        named = [number for number in self._numbers if not number.name.setting]
        epoch = next((number for number in named if number.name.priority == Priority.EPOCH), None)
        steps = [number for number in named if number.name.priority > Priority.EPOCH]
        fractions = [number for number in self._numbers if _is_fraction(number) and number not in self._scores]
        convincing = any(step.name.plain or (self._has_metric and not step.name.mentioned) for step in steps)
        if fractions and (epoch or self._has_metric) and not convincing:
            steps = []
        between = self._text[fractions[0].found.end() : fractions[1].found.start()] if fractions[1:] else "none"
        if not epoch and self._has_metric and not _SHARE.sub("", between).strip(" [](),|"):
            epoch = fractions.pop(0)  # `[3/10][41/412]`
        return epoch, steps, fractions

    def _best_named(self, steps: list[Number]) -> list[CounterMatch | None]:
        """Read each value of the name with the highest priority. Ranks that share a line repeat that name."""
        best = max((step.name for step in steps), key=lambda name: (not name.mentioned, name.priority))
        alike = [step for step in steps if step.name == best]
        longest = max(step.total or 0 for step in alike)  # `step 11/233, train step 244/2330`
        alike = [step for step in alike if step.total in (None, longest)]
        found = list(map(self._named, alike[:_MAX_WEIGHED]))
        return [*found, *(replace(last, value=step.value) for step in alike[_MAX_WEIGHED:] if (last := found[-1]))]

    def _with_epoch(self, matches: list[CounterMatch], epoch: Number, steps: list[Number]) -> list[CounterMatch]:
        """Put the line's epoch on its counters, or make it a counter where nothing finer will move."""
        if not matches:
            coarse = self._named(epoch) if epoch.name.text else None
            finer = self._beside(epoch) or self._unfamiliar() if coarse and coarse.role == "training" else None
            return list(filter(None, [coarse, finer]))
        nested = epoch.total is not None or any(step.gap.rstrip().endswith("[") for step in steps)
        for match in matches:
            match.epoch = epoch.value
            match.per_epoch = match.priority <= (Priority.STEP if nested else Priority.BATCH)
        # `Epoch 4 | Steps: 64` gives the epoch's length, and only the epoch will move.
        if epoch.name.plain and all(not match.sure and match.name.endswith("s") for match in matches):
            return list(filter(None, [self._named(epoch), *matches]))
        return matches

    def _beside(self, epoch: Number) -> CounterMatch | None:
        """Read the count in brackets right after the epoch: `Epoch 3 (200) loss`. It must be seen to rise."""
        if not self._has_metric or not (found := _IN_BRACKETS.match(epoch.after)):
            return None
        return CounterMatch("count", amount(found[1]), priority=Priority.BATCH, sure=False, epoch=epoch.value)

    def _role(self, number: Number) -> Role | None:
        """Return the role that the nearest telling word before a number gives it, or None for chatter."""
        before, priority, total = topics_of(number.before), number.name.priority, number.found["total"]
        after = "" if self._has_metric else _GAUGE.sub("", number.after) if priority and total else number.after
        if not self._has_loss and "chatter" in before + topics_of(after):
            return None
        if "reporting" in before and not (self._has_metric or total or priority > Priority.BATCH):
            return None
        for topic in reversed(before):
            if topic == "evaluation" and not (self._has_loss and METRIC.search(number.before)):
                return "work" if "work" in before and not self._has_metric else "evaluation"
            if topic == "training" and (self._has_metric or not {"work", "saving"} & set(before)):
                return "training"
            if topic in ("saving", "work") and not self._has_loss:
                return "work" if "work" in before else "saving"
        return "unlabelled"

    def _named(self, number: Number) -> CounterMatch | None:
        """Read a number that has a counter's name: `step 5`."""
        if not (role := self._role(number)):
            return None
        name, total = number.name, number.total or self._total_elsewhere(number)
        if role in ("evaluation", "saving", "work"):
            return CounterMatch(name.text, number.value, total, role, sure=name.plain or total is not None)
        later = () if self._has_loss else topics_of(number.after)
        instruction = not self._has_metric and "training" not in later and _INSTRUCTION.match(number.after)
        if "saving" in later and (self._has_metric or instruction):
            return CounterMatch(name.text, number.value, total, "saving")
        measured = self._has_loss or (self._has_metric and _DECIMAL.search(self._text))
        if (name.mentioned and name.plain and not measured) or (instruction and name.priority > Priority.EPOCH):
            return CounterMatch(name.text, number.value, total, "work", sure=False)
        sure = total is not None or self._has_loss or self._plainly_a_counter(number, role)
        if name.priority == Priority.BATCH and role == "unlabelled" and not self._has_loss:
            role = "work" if "work" in later else role
        elif not ("evaluation" in later and total):
            role = "training"
        in_banner = name.priority > Priority.EPOCH and not self._has_metric and bool(_RULES.search(self._text[:200]))
        in_banner = in_banner and (total or 0) <= MAX_STAGES
        return CounterMatch(name.text, number.value, total, role, name.priority, sure, in_banner=in_banner)

    def _total_elsewhere(self, number: Number) -> int | None:
        """Find a count's total beside a second name for the same value, or in a field such as `max_steps`."""
        if number.name.priority == Priority.EPOCH:
            return None
        for other in self._numbers:
            is_count = other.name.priority > Priority.EPOCH if other.name.text else not _MEMORY.search(other.gap)
            if is_count and other.total and other.value == number.value:
                return other.total
        stated = _TOTAL.search(self._text) if self._has_loss or number.name.plain else None
        believable = stated and (amount(stated[1]) > number.value or "current" in number.name.text)
        return amount(stated[1]) if stated and believable else None

    def _plainly_a_counter(self, number: Number, role: Role) -> bool:
        """Whether one match is enough to count, on a line with no total and no loss."""
        name, after = number.name, number.after
        metrics = {metric.lower() for metric in METRIC.findall(self._text)} - {"lr"}
        if not number.value and not metrics and self._has_metric:
            return False  # `step=0, lr=0.0` is printed as the optimizer is made
        if metrics and _MEASUREMENT.search(after) and name.priority != Priority.BATCH and not name.mentioned:
            return True
        if role == "training" and not after.startswith(","):
            return name.plain
        assigned = number.gap.rstrip().endswith((":", "="))
        if name.priority in (Priority.EPOCH, Priority.BATCH):
            return name.plain and not assigned and len(words_of(number.before)) <= 3 and not after.startswith(",")
        indented_key = assigned and self._text[:1].isspace() and not after.strip(" ,")
        return name.plain and not indented_key

    def _fraction(self, fractions: list[Number], in_epoch: bool) -> CounterMatch | None:
        """Read an unnamed count with a total: `[5/100]`."""
        number = next((number for number in fractions if not _MEMORY.search(number.gap[-14:].split("]")[-1])), None)
        if not number or (number.total and number.value > number.total) or not (role := self._role(number)):
            return None
        name, later = f"count:{_label(number)}", topics_of(number.after)
        if role not in ("training", "unlabelled"):
            return CounterMatch(name, number.value, number.total, role)
        is_score = METRIC.search(number.gap) or number.found["total"].endswith("B") or self._is_arithmetic(number)
        if is_score and self._has_metric:
            return None
        trains = self._has_loss or in_epoch or role == "training" or _STEP_RATE.search(self._text)
        if not is_score and (trains or (self._has_metric and "evaluation" not in later)):
            role = "unlabelled" if "evaluation" in later and not self._has_loss else "training"
            return CounterMatch("count", number.value, number.total, role, Priority.BATCH)
        role = "saving" if "saving" in later else "evaluation" if "evaluation" in later else "work"
        sure = role in later or self._text.startswith("[" + number.found[0])
        return CounterMatch(name, number.value, number.total, role, sure=sure)

    def _is_arithmetic(self, number: Number) -> bool:
        """Whether the fraction only shows how a figure came about: `accuracy 0.5 (4/8)`, `sqrt(4/8) = 0.7`."""
        explains = not self._has_loss and _FIGURE_THEN_BRACKET.search(number.before[-24:])
        return bool(explains) or number.after.startswith(") = ")

    def _index(self) -> CounterMatch | None:
        """Read a number with no name and no total that stands before a metric: `[3, 200] loss: 0.4`."""
        text, metric = self._text, METRIC.search(self._text)
        index = _INDEX.search(text, 0, metric.start() + 1) if metric and "." in text[metric.end() :] else None
        if not index or (not self._has_loss and "chatter" in topics_of(text)):
            return None
        value, epoch = amount(index["value"] or index["bare"]), int(index["epoch"]) if index["epoch"] else None
        sure = not index["bare"] and not text[: index.start()].strip(" ]")  # mid-line, [3] may be a rank or a process
        return CounterMatch("count", value, None, "training", Priority.BATCH, sure, epoch, per_epoch=epoch is not None)

    def _wordless(self) -> CounterMatch | None:
        """Read a count by its place alone. It must be seen to rise."""
        found = _WORDLESS.search(self._text)
        if not found or set(topics_of(self._text)) - {"training"}:
            return None
        return CounterMatch("count", amount(found[found.lastindex or 0]), priority=Priority.MICRO_STEP, sure=False)

    def _amount(self) -> CounterMatch | None:
        """Read an amount of work done: `loaded 500 files`."""
        for number in self._numbers[:_MAX_WEIGHED]:
            counts_things = _THINGS.fullmatch(number.unit) or _THINGS.search(number.gap[-16:].lower())
            if counts_things or number.found["value"].endswith("B"):
                role = self._role(number)
                if role == "unlabelled" and "work" in topics_of(number.after):
                    role = "work"
                if role in ("evaluation", "saving", "work") and not (_MEMORY.search(number.gap) or "/s" in number.gap):
                    return CounterMatch(f"amount:{_label(number)}", number.value, None, role, sure=False)
        return None

    def _unfamiliar(self) -> CounterMatch | None:
        """Read a count under a name of the user's own, ahead of the line's metrics. It must be seen to rise."""
        metric = METRIC.search(self._text)
        if not metric or not _MEASUREMENT.search(self._text, metric.start()):
            return None
        if {"chatter", "evaluation"} & set(topics_of(self._text[: metric.start()])):
            return None
        for number in self._numbers:
            words = words_of(number.gap)
            known = number.name.text or not words or _MEMORY.search(number.gap) or _NOT_PROGRESS.fullmatch(words[-1])
            if (
                not known
                and "/s" not in number.gap
                and number.found.end() <= metric.start()
                and number.found["value"][-1].isdigit()
            ):
                return CounterMatch(words[-1], number.value, priority=Priority.MICRO_STEP, sure=False)
        return None


def _is_fraction(number: Number) -> bool:
    """Whether it is an unnamed count with a total, and not a sum over a count, as in `206.012/500`."""
    mean = _DECIMAL.search(number.found["value"]) and number.found[0].replace(".", "", 1).replace("/", "").isdecimal()
    return bool(number.found["total"]) and not (number.name.text or mean)


def _is_score(number: Number) -> bool:
    """Whether it is the hits and the tries behind an accuracy: `Acc: 50.0% (64/128)`."""
    start = number.found.start()
    return bool(number.found["total"] and _SCORE_THEN_BRACKET.search(number.found.string, max(0, start - 32), start))


def _label(number: Number) -> str:
    return " ".join(words_of(without_digits(number.before[-60:]))[-3:])
