"""What the name of a file or directory says about the checkpoint in it."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

ASIDE = ".stallwatch-aside"

TORCH_SUFFIXES = (".pt", ".pth", ".th", ".ckpt", ".bin", ".pkl", ".pickle", ".pth.tar", ".pt.tar")
STATE_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors")
RARE_SUFFIXES = (".state", ".chkpt", ".tar")  # of a checkpoint only if the rest of the name says so
STATE_FILES = (*STATE_SUFFIXES, *RARE_SUFFIXES, ".distcp")
LOG_SUFFIXES = (".log", ".txt", ".out", ".err", ".csv", ".jsonl", ".png")

TEMPORARY = re.compile(r"(^|/)(\.tmp\w*|\.nfs\w+|[^/]*\.(tmp|temp|part|partial|lock))$")
UNFINISHED = re.compile(r"\d[-_.](tmp|temp|partial|incomplete)$")
LATEST = re.compile(r"(?<![a-z])(last|latest|current|newest)(?![a-z])", re.I)
FINISHED = re.compile(r"(?<![a-z])(final|export|exported|merged)(?![a-z])", re.I)
WEIGHTS = re.compile(r"(pytorch_|adapter_|diffusion_pytorch_)?model(_fsdp)?([-_][-\w]*\d)?\.(safetensors|bin|pt|pth)")
BEST = re.compile(r"(?<![a-z])best|best(?![a-z])", re.I)
BEST_DIRECTORY = re.compile(r"((model|checkpoint|ckpt)[-_])?best([-_](model|checkpoint|ckpt|adapter|tfmr))?s?")
AVERAGE = re.compile(r"((model|checkpoint|ckpt)[-_.])?(avg|averaged?|swa|ema)(?![a-z])", re.I)
# Written for a post-mortem, not to go on from.
DUMP = re.compile(r"(?<![a-z])(bad|crash(ed)?|nan|diverged|broken|corrupt(ed)?)(?![a-z])(?<!=nan)", re.I)
TRIAL = re.compile(r"(?<![a-z])(k?fold|trial|split|seed|stage|phase)[-_=]?\d+", re.I)
DATE = re.compile(r"20\d\d-\d\d-\d\d|(?<!\d)[0-2]\d[-:][0-5]\d[-:][0-5]\d(?!\d)")
MACHINE = re.compile(r"(?<![a-z])(node|host|worker|gpu)[-_=]?\d", re.I)
RUN_DIRECTORY = re.compile(r"checkpoints|ckpts?|lightning_logs|version_\d+")
PART = re.compile(r"[-_.]?(?<![a-z])(rank|stage|shard|part|[ptdm]p)[-_=]?(\d{1,6})(?!\d)", re.I)

NETWORK = re.compile(r"(?<![a-z])(net[-_]?)?(g|d|gen|disc|generator|discriminator|actor|critic)(?![a-z])", re.I)

_ROLE = re.compile(
    rf"(?<![a-z])(model|weights|optim|optimizer|opt|scheduler|sched|scaler|ema|rng)(?![a-z])|{NETWORK.pattern}", re.I
)
_SAVE_WORDS = "checkpoint|ckpt|chkpt|snapshot|save|state|model|weights"
_NUMBER = r"(\d{1,18})(?!\d|\.\d)"
_STEP = re.compile(rf"(?<![a-z])(?:(?:global_?)?steps?|iter|iteration|it|updates?|ba|batch)[-_=]?{_NUMBER}", re.I)
EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep)[-_=]?{_NUMBER}", re.I)
_BARE = re.compile(rf"(?:^|[-_]|(?<!\d)\.|{_SAVE_WORDS}){_NUMBER}(?![a-z])", re.I)
CHECKPOINT_WORD = re.compile(
    rf"{_SAVE_WORDS}|(?<![a-z])(step|iter|epoch|ep\d|last|latest|best|stage|rank)|^\d+\.", re.I
)
# ckpt_5 is one. model_5 is not: it may be one rank's part of a save.
NUMBERED_SAVE = re.compile(
    r"^\d+$|(?<![a-z])(checkpoint|ckpt|chkpt|snapshot|save|(global_?)?step|iter|iteration|update|epoch|ep)s?[-_=]?\d+"
    r"(?![a-z])|\.ckpt$|\.orbax-checkpoint-tmp",
    re.I,
)


class NameNumber(NamedTuple):
    """The number in a checkpoint's name."""

    value: int
    is_step: bool  # the name says so; otherwise it may count epochs or saves


def conventional(name: str) -> str:
    """Move a count that follows the suffix before it: model.pth.tar-3 becomes model-3.pth.tar."""
    return re.sub(r"((?:\.pth?)?\.tar|\.pth?|\.ckpt)([-_]\d+)$", r"\2\1", name) if name[-1:].isdigit() else name


def is_state_file(name: str) -> bool:
    return conventional(name).endswith(STATE_FILES)


def says_best(path: str) -> bool:
    directory, name = os.path.split(path)
    return bool(BEST.search(name) or BEST_DIRECTORY.fullmatch(os.path.basename(directory)))


def number_in(name: str) -> NameNumber | None:
    """Find the step, the epoch or else the last bare number in a name. Ranks, folds and dates do not count."""
    name = DATE.sub("", TRIAL.sub("", PART.sub("", name))).partition(".orbax-checkpoint-tmp")[0]
    if found := _STEP.search(name):
        return NameNumber(int(found[1]), True)
    if found := EPOCH.search(name):
        return NameNumber(int(found[1]), False)
    bare = _BARE.findall(name)
    return NameNumber(int(bare[-1]), False) if bare else None


def trial_of(path: str) -> str:
    """Return the folds, trials and stages that a path names. In a file's own name, a stage is a pipeline's."""
    directory, name = os.path.split(path)
    return " ".join(found[0].lower() for found in TRIAL.finditer(os.path.join(directory, PART.sub("", name))))


def series_of(name: str) -> str:
    """Return a key that is the same for all the names that one save routine makes."""
    name = re.sub(r"-v\d+(?=\.ckpt$)|\.orbax-checkpoint-tmp.*", "", name)
    return re.sub(r"\d+(\.\d+)?", "#", name)


def set_of(name: str) -> str:
    """Return a key that is the same for files saved together: one a rank, or model_5.pt and optimizer_5.pt."""
    name = conventional(name)
    if name.endswith(".ckpt"):
        return PART.sub("", name)
    stem = re.sub(r"\.\w+(\.tar)?$", "", PART.sub("", name))
    return re.sub(r"[-_]+", "_", _ROLE.sub("", stem)).strip("_.") + ".tar" * name.endswith(".tar")


def is_one_half(part: Iterable[str], files: Iterable[str]) -> bool:
    """Whether some files of a save are its weights without its optimizer, or the reverse."""

    def kinds(paths: Iterable[str]) -> set[bool]:
        return {"optim" in os.path.basename(path) for path in paths if is_state_file(path)}

    return len(kinds(files)) == 2 and len(kinds(part)) == 1
