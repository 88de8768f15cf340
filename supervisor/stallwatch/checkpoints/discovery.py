"""Finds the directory of a job's checkpoints: from its command line, its log and the files that it writes.

Checkpoints there are moved and resumed from, so in doubt the answer is the narrower directory, or none.
Only names are looked at: a call to a file system could hang.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stallwatch.checkpoints.command_line import innermost_commands, options, script_arguments_start
from stallwatch.system.text import strip_ansi

_PLACE = r"_?(?:dir|directory|path|folder|root)"
_OUTPUT_FLAG = (
    rf"(?:(?:model|checkpoints?|ckpt|train|training)_)?(?:out|outputs?|save|saving|dump)(?:_(?:model|checkpoints?|ckpt))?"
    rf"(?:{_PLACE})?|(?:work|exp|experiment|run|results?)_?(?:dir|folder)|default_(?:root|local)_dir|dirpath"
)
_CHECKPOINT_FLAG = r"(?:checkpoints?|ckpts?|snapshots?)_?(?:dir|directory|folder|root)"
_INPUT_SECTION = r"data|token|cache|teacher|ref|reward|pretrain|base|eval|profil|load|init|wandb|logger|tensorboard"
_RUN_NAME_FLAG = r"(?:exp|experiment)_?(?:name|id)?|name|run_id"
_SHARED = (
    r"/+(?:tmp|home|root|scratch|data|mnt|media|work|workspace|opt|srv|usr|var|run|nfs|lustre|gpfs|fsx|shared?)?"
    r"|/(?:(?:var|usr)/tmp|(?:home|users)/[^/]+|dev(?:/[^/]+)?|(?:proc|sys)/.*)"
)
_TEMPORARY = r"/tmp/(?:.*/)?tmp[a-z0-9_]{8}"
_CACHE = r"/(?:\.cache|\.triton|site-packages|__pycache__|torch_extensions|torchinductor_[^/]*|wandb|models--[^/]*)/"

_WEIGHTS = (
    r"\.(?:pt|pth|th|ckpt|bin|safetensors|distcp|nemo|pth\.tar|pt\.tar|pkl|pdparams|msgpack|state|chkpt|keras|h5)$"
    r"|\.(?:pth?(?:\.tar)?|ckpt)[-_][0-9]+$"
)
_CHECKPOINT_WORD = r"(?i)checkpoint|ckpt|snapshot"
_CHECKPOINT_FILE = (
    rf"{_CHECKPOINT_WORD}|model|weights|optim|(?<![a-z])(?:epoch|step|iter|last|latest|best|ep[0-9]|net)"
    r"|(?<!hidden_)state|\.distcp$|\.nemo$"
)
_DATA = (
    r"(?i)(?<![a-z])(?:data(?:sets?)?|cached?|features?|embed\w*|logits|preds?|predictions?|samples?|tokens)(?![a-z])"
)
_DATA_DIRECTORY = r"(?i)data(?:sets?)?|.*cache|features|embeddings"
_STEP_DIRECTORY = (
    r"(?i)(?:tmp-)?(?:(?:checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?){1,2}[0-9]+(?:[-_](?:step|iter)[-_=]?[0-9]+)?"
    r"(?:\.tmp)?|ep[0-9]+-ba[0-9]+|CKPT\+.*|.*\.ckpt|.*\.orbax-checkpoint-tmp.*"
)
_PART_DIRECTORY = (
    r"mp_rank_[0-9_]+|(?:pytorch_model_fsdp|optimizer)_[0-9]+|checkpoint|weights|model|optim|actor|default"
)
_NUMBERED_FILE = r"(?i)(?:checkpoint|ckpt|step|iter|epoch|ep)[-_=]?[0-9]"

_SAVED_STATE = rf"{_CHECKPOINT_WORD}|model|state|weights"
_NO_SAVE = r"(?i)load|resum|restor|\bnot\b|found|tokeniz|config|\.py\b.*line"
_SAVING = (
    r"(?i)sav(?:ing|ed)\b(?P<what>[^\n\r]{0,100}?)(?:[ ](?:to|in|into|at|as|under)\b:?|:)[ ]+(?!iter|step|epoch|global)"
    r"(?P<rest>[^\n\r]{1,1000})(?P<ended>[\n\r])?"
)


def directories_in_command(command: Sequence[str], cwd: str) -> list[str]:
    """Find the directories that the command's flags name for output. They may not exist yet."""
    outputs: list[str | None] = []
    others: list[str | None] = []
    here: str | None = cwd
    variables: dict[str, str] = {}
    for words in innermost_commands(command):
        words = [re.sub(r"\$\{?(\w+)\}?", lambda use: variables.get(use[1], use[0]), word) for word in words]
        if all(re.match(r"\w+=|export$", word) for word in words):
            variables.update((option.name, option.value or "") for option in options(words))
        elif words[0] in ("cd", "pushd"):
            here = _absolute(words[-1], here) if len(words) > 1 else None
        else:
            flags = [(o.name.lower(), o.value) for o in options(words, script_arguments_start(words)) if o.value]
            # Beside a name, the directory is most often that of all runs, and the job's own lies within.
            run_name = next((value for name, value in flags if re.fullmatch(_RUN_NAME_FLAG, name)), "")
            for name, value in flags:
                section, _, last = name.rpartition(".")
                directory = _named_directory(last, value, run_name, here)
                if not directory or re.search(_INPUT_SECTION, section):
                    continue
                if re.fullmatch(_OUTPUT_FLAG, last) or name == "hydra.run.dir":
                    outputs.append(directory)
                elif re.fullmatch(_CHECKPOINT_FLAG, last) or re.fullmatch(r"checkpoints?\.dir", name):
                    others.append(directory)
    # Beside an output directory, a "checkpoint directory" is where the pretrained weights are.
    return _own(outputs or others)


def _named_directory(flag: str, value: str, run_name: str, cwd: str | None) -> str | None:
    value = value.strip("'\"")
    if re.fullmatch(r"(?i)true|false|yes|no|none|null|[0-9.]+(?<!\.)", value):
        return None
    if flag in ("save", "dump") and re.fullmatch(r"best|last|all|epoch|steps?", value):
        return None
    path = _absolute(value, cwd)
    if path and re.search(_WEIGHTS, path):
        return os.path.dirname(path) if os.path.dirname(path) != cwd else None
    if not path or re.search(r"\.(?:json|jsonl|txt|csv|log|out|ya?ml|png|npy|parquet)$", path):
        return None
    if cwd and os.path.commonpath([path, cwd]) == path:
        return None  # every job that starts here shares it
    return _absolute(run_name, path) if run_name and run_name not in path.split("/") else path


class LoggedSave(NamedTuple):
    """A path that the job's output says a checkpoint was saved to."""

    path: str
    directory: str  # that holds the run's checkpoints; the path itself, unless that is one checkpoint


def saves_in_log(text: str, cwd: str) -> list[LoggedSave]:
    """Find the checkpoints that the text says were saved."""
    found = []
    for match in re.finditer(_SAVING, text):
        before = text[max(0, match.start() - 40) : match.start()].rpartition("\n")[2]
        context = before + match["what"]
        if re.search(_SAVED_STATE, context) and not re.search(_NO_SAVE, re.sub(r"\[.*\]", "", context)):
            path, directory = _logged_path(strip_ansi(match["rest"]), bool(match["ended"]), cwd)
            found += [LoggedSave(path, each) for each in _own([directory])]
    return found


def _logged_path(rest: str, ended: bool, cwd: str) -> tuple[str, str | None]:
    quoted = re.match(r"""(['"`])(.+?)\1""", rest)
    first, _, after = rest.partition(" ")
    # A path with a space in it shows as a next word that goes on with a slash.
    written = quoted[2] if quoted else (rest if re.match(r"[\w-]+/", after) else first).strip().rstrip(".,;!)")
    path = _absolute(written, cwd)
    if not path:
        return "", None
    if re.search(_WEIGHTS, path):
        return path, place_of_save(path)
    if re.fullmatch(_STEP_DIRECTORY, os.path.basename(path)):
        return path, _above_step_directory(path)
    # The text may end in the middle of a path, and the beginning of a path is a wider directory.
    is_full_path = ended or quoted or after
    is_directory = "/" in written and not re.search(r"\.[a-z]{2,11}$", path)
    return path, path if is_full_path and is_directory and os.path.commonpath([path, cwd]) != path else None


def directory_of_written_file(path: str) -> str | None:
    """Find the directory of the run's checkpoints, if the file at this absolute path is a part of one."""
    directory, name = os.path.split(os.path.normpath(path))
    name = re.sub(r"[._-](?:tmp|temp|part|partial|incomplete)(?:[._-]?[0-9]+)?$", "", name)
    if not os.path.isabs(directory) or (name.startswith(".") and name != ".metadata"):
        return None
    is_marker = name in (".metadata", "trainer_state.json", "_CHECKPOINT_METADATA")
    if not (is_marker or re.search(_WEIGHTS, name)) or re.search(_DATA, re.sub(r"^\.metadata$", "", name)):
        return None
    # A file with a step in its own name is a checkpoint by itself, whatever its directory is called.
    above = None if re.search(_NUMBERED_FILE, name) else _above_step_directory(directory)
    parent, directory_name = os.path.split(directory)
    if not above and re.search(r"\.distcp$|^\.metadata$", name):
        above = parent if re.search(_CHECKPOINT_WORD, os.path.basename(parent)) else directory
    if not above and not re.search(_CHECKPOINT_WORD, f"{directory_name}/{name}"):
        is_data = re.fullmatch(_DATA_DIRECTORY, directory_name)
        if is_data or not re.search(_CHECKPOINT_FILE, name):
            return None
    return next(iter(_own([above or directory])), None)


def place_of_save(path: str) -> str | None:
    """Find where to look for a file that the job is known to have saved, whatever its name.

    In a directory that many jobs share, that is the file itself.
    """
    if directory := directory_of_written_file(path):
        return directory
    directory, name = os.path.split(os.path.normpath(path))
    is_data = re.search(_DATA, name) or (
        re.fullmatch(_DATA_DIRECTORY, os.path.basename(directory)) and not re.search(_CHECKPOINT_WORD, name)
    )
    if is_data or not re.search(rf"{_WEIGHTS}|\.tar$", name) or re.fullmatch(_TEMPORARY, directory):
        return None
    return next(iter(_own([_above_step_directory(directory) or directory, path])), None)


def directory_of_described_save(path: str) -> str | None:
    """Return the directory of a save that the user's glob matches, unless many jobs write there."""
    return next(iter(_own([os.path.dirname(path)])), None)


def _above_step_directory(directory: str) -> str | None:
    """Return the directory that holds the numbered saves: out, for out/checkpoint-5/global_step5."""
    parent, name = os.path.split(directory)
    if re.fullmatch(_STEP_DIRECTORY, name):
        nested = re.search(r"(?:^|/)(?:tmp-)?checkpoint-[0-9]+/global_step[0-9]+$", directory)
        return os.path.dirname(parent) if nested else parent
    if name.isdigit() and re.search(_CHECKPOINT_WORD, os.path.basename(parent)) and len(name) < 6:
        return parent  # a longer number is as likely a scheduler's job id
    return _above_step_directory(parent) if re.fullmatch(_PART_DIRECTORY, name) else None


def _absolute(path: str, cwd: str | None) -> str | None:
    if not path or re.search(r"://|[$`{}*%<>\x00-\x1f]", path):  # remote, or not yet filled in
        return None
    path = os.path.expanduser(path) if path.partition("/")[0] == "~" else path
    return os.path.normpath(os.path.join(cwd or "", path)) if cwd or os.path.isabs(path) else None


def _own(directories: Iterable[str | None]) -> list[str]:
    """Remove duplicates, and the places that many jobs write to."""
    return [
        directory
        for directory in dict.fromkeys(directories)
        if directory
        and directory != os.path.expanduser("~")
        and not re.fullmatch(f"{_SHARED}|{_TEMPORARY}", directory)
        and not re.search(_CACHE, directory + "/")
    ]
