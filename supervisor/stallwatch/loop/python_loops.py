"""Finds a finished fold, seed or stage inside one Python that a restart would train again."""

import re
from collections.abc import Sequence

from stallwatch.checkpoints.trainings import describe, training_of
from stallwatch.model.checkpoints import CheckpointChoice
from stallwatch.model.events import Event
from stallwatch.model.snapshot import RaisedException

_LOOKS = r"exists\b|is_?file\b|is_?dir\b|glob\(|listdir\(|except (?:FileNotFound|OS|IO)Error"
_ACTS = r"\bcontinue\b|skip|load|resum|restor|train|\bfit\b|\brun|call\(|system\("
_RESULT = r"(?i:ckpt|checkpoint|result|done|finish|complet|final|metric|model|weights|out|save|last|best|fold|\.pt)"
_NEXT_LINES = r"(?:[^\n]*\n(?![ \t]*def )){0,3}[^\n]*"
_MAKES_ROOM = r"[^\n]*\n?[^\n]*(?:makedirs|mkdir|rmtree|remove\(|unlink\()"
_VARIABLE = r"STALLWATCH_|\bCHECKPOINT\b"
_SKIPS = (
    rf"(?:{_LOOKS})(?!{_MAKES_ROOM}){_NEXT_LINES}(?:{_ACTS})"
    # Many a helper returns if some file is there, so this counts only for a file that is named as a result.
    rf"|(?m:^)(?=[^\n]*{_RESULT})[^\n]*?(?:{_LOOKS})(?!{_MAKES_ROOM}){_NEXT_LINES}\b(?:return|break)\b"
    rf"|{_VARIABLE}"
    r"|(?i:attempt|(?<!warm)(?<!warm_)restart|auto_?resum|load_if_exists|\.restore\(|last_checkpoint)"
)
# `if args.resume:` and its block, the flag itself, and a search for a name that is still free
_ON_REQUEST = (
    r"(?mi)^([ \t]*)(?:el)?if [\w.]*resum\w*(?::| and | is not | != ).*\n(?:\1[ \t].*\n|[ \t]*\n)*"
    r"|if not [\w.]*resum\w* and .*|add_argument\([^\n)]*store_true|while [\w.]*exists\("
)
_DROPS_STATUS = (
    r"(?m)(?:^|:)[ \t]*(?:os\.system|subprocess\.(?:call|run))\((?!.*check).*(?:python|\.py|executable|cmd|command)"
)
_EPOCH = r"(?im)^([^\r\n]{0,80}?)\bepoch[ :=#\[]{1,4}(\d{1,6})\b"
_TURN = r"(?i)\b(fold|trial|seed)[ :=#_-]{0,3}(\d{1,6})\b"
_MAX_PROCESSES = 8192


class DrivenScripts:
    """Follows the scripts that another Python runs in turn, as a sweep does by `subprocess` or `os.system`."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, int], str] = {}  # with their names
        self._workers: set[tuple[str, int]] = set()  # the living processes of any kind that have saved or optimized
        self._finished: dict[str, bool] = {}  # by name: whether it has optimized
        self._alone: set[tuple[str, int]] = set()  # of those, the ones that are no launcher's ranks
        self.failed: tuple[str, RaisedException] | None = None  # the latest that trained alone, and raised
        self.finished_before_latest = ""  # a training that had ended well when the latest script began

    def add(self, event: Event) -> None:
        process = (event.host, event.pid)
        if event.event == "hello" and not event.script and event.name.endswith(".py"):
            # Without an optimizer, a script that saves may prepare data. Then only its next turn shows a sweep.
            earlier = (name for name, optimized in self._finished.items() if optimized or name == event.name)
            self.finished_before_latest = next(earlier, self.finished_before_latest)
            if len(self._running) < _MAX_PROCESSES:
                self._running[process] = event.name
                self._alone |= {process} if event.rank is None else set()
        elif event.event in ("saved", "optimizer") and len(self._workers) < _MAX_PROCESSES:
            self._workers.add(process)
        elif event.event == "goodbye":
            name, has_worked = self._running.pop(process, ""), process in self._workers or bool(event.step)
            self._workers.discard(process)
            if process in self._alone and event.step and event.failure and event.failure.type != "KeyboardInterrupt":
                self.failed = name, event.failure
            self._alone.discard(process)
            # A trainer's helper, such as an evaluation, ends while the trainer lives.
            if name and has_worked and event.how == "clean" and not self._workers:
                self._finished[name] = bool(event.step)
                if self.failed and event.step:  # a restart for that failure would train this one again
                    self.finished_before_latest = name


def drops_status(source: str) -> bool:
    """Whether the code runs another script and does not look at how that ended."""
    return bool(re.search(_DROPS_STATUS, source))


def looks_for_results(sources: Sequence[str]) -> bool:
    """Whether the code of a job that was not asked to resume looks for what is there already."""
    return reads_variable(sources) or any(re.search(_SKIPS, re.sub(_ON_REQUEST, "", text)) for text in sources)


def reads_variable(sources: Sequence[str]) -> bool:
    return any(re.search(_VARIABLE, text) for text in sources)


def may_skip_finished(sources: Sequence[str]) -> bool:
    """Whether the code may pass over what is done. If the code that trains is not among the sources, it may."""
    return looks_for_results(sources) or not any(re.search(r"save|dump|\.fit\(|\.train\(", text) for text in sources)


def finished_on_disk(choice: CheckpointChoice, cwd: str) -> str:
    """Name an earlier training that was saved by the same command as the latest."""
    of_other_scripts = {training_of(path) for path in choice.by_script.values()}
    own = [each for each in choice.rivals if each not in of_other_scripts]
    if own and own[0] in (training_of(each.path) for each in choice.broken):  # then that is the one that failed
        own = [training_of(choice.checkpoint.path)] if choice.checkpoint else own
    return describe(own[0], cwd) if own and choice.script else ""


def finished_in_log(log: str) -> str:
    """Name a fold, trial or seed after whose losses the log goes on to the next."""
    current: dict[str, re.Match[str]] = {}
    for turn in re.finditer(_TURN, log):
        before = current.setdefault(turn[1].lower(), turn)
        if int(turn[2]) > int(before[2]):
            if "loss" in log[before.end() : turn.start()].lower():
                return f"{before[1].lower()} {before[2]}"
            current[turn[1].lower()] = turn
    return ""


def epochs_begin_again(log: str) -> bool:
    """Whether lines of one kind count epochs up, and then from the start again."""
    highest: dict[str, int] = {}
    for line in re.finditer(_EPOCH, log):
        kind, epoch = re.sub(r"[\W\d]+", "", line[1]), int(line[2])
        if epoch <= 1 and highest.get(kind, 0) >= epoch + 2:  # a rank may lag by one
            return True
        highest[kind] = max(epoch, highest.get(kind, 0))
    return False
