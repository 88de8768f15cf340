"""Parses one line of output into the counters and the loss that it shows."""

import math
import re
from collections.abc import Sequence

from msgspec import Struct

from stallwatch.progress.bars import read_percent, split_bar
from stallwatch.progress.counter import CounterMatch
from stallwatch.progress.counts import CountParser
from stallwatch.progress.losses import training_loss
from stallwatch.progress.numbers import INTEGER, amount
from stallwatch.progress.spellings import respell
from stallwatch.progress.words import Priority, Role, priority_of, topics_of, words_of
from stallwatch.system.text import OWN_LINE, strip_ansi

_LAUNCHER = re.compile(
    r"(?: {0,4}(?P<task>\d{1,5}): (?=\D|\d{4}-)|\[(?:rank|default|pod/)[^\]]{0,80}\]:?"
    r"|\([\w.]{0,60} ?pid=[^)]{1,60}\) ?"
    r"|\[\d+,[\w:,-]{1,40}\]<std(?:out|err)>:|[\w.]{1,30}-[\w.-]{0,30}\d: ){1,3}"
)
# Dates, times and paths are full of digits, slashes and words that say nothing of the line.
_DATE = re.compile(r"\d(?<![\w/.]\d)(?:\d{0,3}[-/]\d\d[-/]\d{2,4}(?![\d/])T?|\d/\d\d (?=\d\d:\d\d))")
_TIME = re.compile(r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?Z?")
_PATH = re.compile(
    r"(?<![\w/.\])-])(?:[a-z0-9]{1,8}:/|\.{0,2})/[A-Za-z_./][^\s,'\"]*|(?<![\w.-])[\w.-]{1,60}\.py\b(?::\d+)?"
)
_GLOG = re.compile(r"^[IWE]\d{4} [\d:.]{8,18} +\d+ [^\]]{1,200}\] ?")
_LOGURU = re.compile(r"\| [\w.]{1,100}:[\w<>]{1,60}:\d{1,6} - ")  # module:function:line
_RANK = re.compile(r"(?i)(?:rank|default|worker|pid)[ _=:]{0,2}(\d{1,8})")
_GLUED = re.compile(r"(?i)(?=\d)(?:(?<=\bstep)|(?<=\biter)|(?<=\biteration)|(?<=\bbatch)|(?<=\bepoch))")
# A Python warning, and the line of code that it or a traceback quotes.
_QUOTED_CODE = re.compile(r"[a-z]Warning: .*|^ {2,8}(?:[\w.]{1,80} = )?\w{1,80}(?:\.\w{1,80}){1,6}\(.*")
_DIGIT = re.compile(r"\d")
_FRACTIONAL_EPOCH = re.compile(r"epoch[\"']?[:=] ?[\"']?(\d{1,6}(?:\.\d{1,20})?(?:e-\d{1,2})?)")
_HEADING = re.compile(
    r"\b(?:running|start(?:ing)?|begin(?:ning)?) (?:the )?(?:(?P<training>train)|eval|valid|predict|test)"
    r"|\* (?:evaluate|predict) \*|\b(?:evaluating|validating|testing)\b"
    r"|\b(?P<work>tokeni[sz]ing|preprocessing|downloading)\b(?! (?:is|was|has|took|done|complete|finished|bars))"
)
_OPTIMIZER_STEP = re.compile(rf"\b(?:global|optimizer|opt)[_ ]step[=:] ?({INTEGER})(?![.\de])|num_updates=({INTEGER})")
_EVALUATION_LOSS = re.compile(r"\b(?:e?val(?:id(?:ation)?)?|test)[ _/]loss")
_CELL = re.compile(r"[^\s|│┃,\[\]]+")
_NUMERIC_CELL = re.compile(r"[-+]?(?:[\d.:]+(?:e[-+]?\d+)?[a-zA-Z%]{0,2}|nan|inf)")


class ParsedLine(Struct):
    matches: list[CounterMatch] = []
    loss: float | None = None
    overflow: bool = False
    evaluation_loss: bool = False  # its only loss is an evaluation's
    lowered: str = ""
    epoch_fraction: float | None = None
    heading: Role | None = None  # what a bar with no label would be, if one came next
    column: tuple[int, str] | None = None  # a table's header: the place and name of its counter
    row: list[str] = []  # a row of numbers


def parse_line(raw: bytes, patterns: Sequence[re.Pattern[str]]) -> ParsedLine:
    text = raw.decode(errors="replace")
    if OWN_LINE.match(text):
        return ParsedLine()
    nested = "\x1b[A" in text
    text = strip_ansi(text).replace("\0", "").replace("\ufeff", "")
    line = ParsedLine([match for pattern in patterns if (match := _match_pattern(pattern, text))])
    printed, text = text, respell(text)
    is_respelled = text != printed
    printer = _RANK.search(text, 0, 120)
    rank = int(printer[1]) if printer else None
    if (launcher := _LAUNCHER.match(text)) and not text[launcher.end() :].startswith("loss"):
        text = text[launcher.end() :]
        rank = int(launcher["task"]) if launcher["task"] else rank
    text = _GLOG.sub("", _LOGURU.sub("| ", text) if " - " in text else text)
    line.lowered = lowered = text.lower()
    if "loss" in lowered or "overflow" in lowered:
        line.loss, line.overflow = training_loss(lowered), "overflow" in lowered and "skipping step" in lowered
        line.evaluation_loss = line.loss is None and bool(_EVALUATION_LOSS.search(lowered))
    if not line.matches and _DIGIT.search(text) and not line.overflow:
        line.matches = _find_counters(text, line.loss is not None, nested)
    for match in line.matches:
        match.rank = rank
        if is_respelled and match.name.isalpha() and match.name not in ("bar", "count", *words_of(printed[:400])):
            match.word = _word_before(match.value, printed)
    if not line.matches or line.matches[0].priority <= Priority.EPOCH:
        _read_context(line, lowered)
    return line


def _word_before(value: int, text: str) -> str:
    found = re.search(r"([^\W\d]{1,24})\W{1,12}0*$", text[:400].partition(str(value))[0][-48:])
    return found[1] if found else ""


def _match_pattern(pattern: re.Pattern[str], text: str) -> CounterMatch | None:
    groups = found.groupdict("") if (found := pattern.search(text)) else {}
    numbers = {name: amount(each.strip()) for name, each in groups.items() if re.fullmatch(INTEGER, each.strip())}
    if "step" not in numbers:
        return None
    name, total, epoch = f"pattern:{pattern.pattern}", numbers.get("total"), numbers.get("epoch")
    return CounterMatch(name, numbers["step"], total, priority=Priority.PATTERN, epoch=epoch)


def _find_counters(text: str, has_loss: bool, nested: bool) -> list[CounterMatch]:
    matches = []
    # A bar has no line end, so another rank's bar, or any other message, may follow it on the line.
    for _ in range(8):
        if not (split := split_bar(_without_timestamp(text), has_loss, nested)):
            break
        bar, rest = split
        if bar:
            matches.append(_prefer_optimizer_step(bar, text[: len(text) - len(rest)]))
        text, has_loss = rest, has_loss and training_loss(rest.lower()) is not None
    if not has_loss:
        text = _QUOTED_CODE.sub("", text)
    if not _DIGIT.search(text):
        return matches
    text = _TIME.sub("", _DATE.sub("", text))
    if "/" in text or ".py" in text:
        text = _PATH.sub("", text)
    counts = CountParser(_GLUED.sub(" ", text) if has_loss else text, has_loss).parse()
    if not counts and not has_loss and "%" in text and (percent := read_percent(text)):
        counts = [percent]
    return matches + counts


def _without_timestamp(text: str) -> str:
    if text[:1] not in "[12" or not _DATE.search(text, 0, 12):
        return text
    return _TIME.sub("", _DATE.sub("", text[:36], count=1), count=1) + text[36:]


def _prefer_optimizer_step(bar: CounterMatch, text: str) -> CounterMatch:
    """Return the optimizer's step if a bar of micro-steps shows it, and otherwise the bar."""
    if bar.role in ("training", "unlabelled") and (found := _OPTIMIZER_STEP.search(text)):
        step = amount(found[1] or found[2])
        total = bar.total if step == bar.value else None
        word = None if found[0].startswith("global") else found[0].replace(":", "=").partition("=")[0]
        return CounterMatch("global step", step, total, priority=Priority.OPTIMIZER_STEP, epoch=bar.epoch, word=word)
    return bar


def _read_context(line: ParsedLine, lowered: str) -> None:
    """Note what a line with no step says about its neighbours: a heading, or a table's header or row."""
    if line.loss is not None:
        if "chatter" in topics_of(lowered) and not line.matches and math.isfinite(line.loss):
            line.loss = None
        elif epoch := _FRACTIONAL_EPOCH.search(lowered):
            line.epoch_fraction = float(epoch[1]) if "." in epoch[1] else None
    elif heading := _HEADING.search(lowered):
        line.heading = "training" if heading["training"] else "work" if heading["work"] else "evaluation"
    cells = _CELL.findall(lowered[:200])
    if len(cells) < 2 or line.matches:
        return
    if "loss" in lowered and not any(map(_NUMERIC_CELL.fullmatch, cells)):
        cells[1] = "step" if cells[:2] == ["e", "#"] else cells[1]  # spaCy's
        column = max(enumerate(cells[:3]), key=lambda cell: priority_of(cell[1]))
        line.column = column if priority_of(column[1]) else None
    elif all(map(_NUMERIC_CELL.fullmatch, cells)):
        line.row = cells
