"""Puts the checkpoint on the command line of a restarted job."""

import contextlib
import os
import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from stallwatch.checkpoints.command_line import (
    Option,
    ShellCommand,
    innermost_commands,
    options,
    script_arguments_start,
    shell_string_position,
    simple_commands,
)
from stallwatch.checkpoints.discovery import directories_in_command

# The commands of a shell string that have saved checkpoints, as in "0,2". The last wrote the one to resume from.
STAGES_VARIABLE = "STALLWATCH_STAGES"

_RESUMES = r"(?:\w+\.)*(?:resume(?:_from)?(?:_checkpoint|_ckpt)?(?:_path|_dir|_file)?)|(?:fit\.|trainer\.)?ckpt_path"
# These continue a run in some scripts, and give initial weights in others.
_MAY_RESUME = r"(?:\w+\.)*(?:(?:load|restore)(?:_from)?(?:_checkpoint|_ckpt)?|checkpoint|ckpt)(?:_path|_file)?"
_CARRIERS = r"set|o|opts?|options?|overrides?|cfg_options"
_OVERRIDE = r"[A-Z][A-Z0-9]*(?:[._][A-Z0-9]+)+|[a-z_]\w*(?:\.\w+)+=.*"
_WEIGHT_FILE = r"\.(?:pt|pth|ckpt|bin|tar|safetensors)(?:[-_][0-9]+)?$"
_VARIABLE = "STALLWATCH_CHECKPOINT"
_TRIAL_COUNT = r"(?:\w+\.)*(?:(?:n|num|k|cv)_?(?:folds|trials)|k_?fold)"
_UNDOES_OR_BRANCHES = r"rm|mv|find|rsync|git|if|then|else|for|while|until|do|case|!|\{"
_THEN_ON_SUCCESS = r"(?:\\\n|\s|(?:\d?|&)[<>]+&?\s*[^\s&|;()]+)*(?=&&\s*(?:\\\n\s*)*$)"
_LONGEST_SCRIPT = 1 << 20

_Edits = dict[int, list[str]]  # what takes the place of the word at an index; at the length, what is appended


def with_resume_arguments(
    command: Sequence[str], resume_args: Sequence[str], checkpoint: str | None, stages: str = ""
) -> list[str]:
    """Return the command for an attempt that resumes from `checkpoint`. With none, it is as typed.

    `stages` is the value of STAGES_VARIABLE.
    """
    trained = [int(stage) for stage in stages.split(",") if stage.isdecimal()]
    edits = _edits(command, resume_args, checkpoint, trained) if checkpoint else {}
    edited = [new for index, word in enumerate(command) for new in edits.get(index, [word])]
    return edited + edits.get(len(command), [])


def stage_of(command: Sequence[str], lineage: Sequence[Sequence[str]]) -> int | None:
    """Find which command of a shell string started a process, if just one fits best.

    `lineage` is the process's `sys.argv`, and then the command lines of the processes above it.
    """
    position = shell_string_position(command)
    if position is None:
        return None
    commands = [words for words, _ in simple_commands(command[position])]
    scripts = [
        words[script_arguments_start(words) - 1 :] for words in lineage[:0:-1] if not shell_string_position(words)
    ]
    stages = (_best_fit(commands, argv) for argv in [*scripts, *lineage[:1]] if argv)
    return next((stage for stage in stages if stage is not None), None)


def stage_saving_to(command: Sequence[str], cwd: str, checkpoint: str) -> int | None:
    """Find the only command of a shell string whose flags name a directory that holds the checkpoint."""
    position = shell_string_position(command)
    commands = enumerate(simple_commands(command[position]) if position is not None else ())
    named = {index: directories_in_command(words, cwd) for index, (words, _) in commands}
    found = [index for index, each in named.items() if any(checkpoint.startswith(f"{path}/") for path in each)]
    return found[0] if len(found) == 1 else None


def _best_fit(commands: list[list[str]], argv: Sequence[str]) -> int | None:
    script = os.path.basename(argv[0])
    modules = {script.removesuffix(".py"), os.path.basename(os.path.dirname(argv[0]))}
    fits = {}
    for index, words in enumerate(commands):
        for at, word in enumerate(words):
            is_module = at > 0 and words[at - 1] == "-m" and word.rpartition(".")[2] in modules
            if is_module or os.path.basename(word) == script:
                typed = [each for each in words[at + 1 :] if "$" not in each]
                fits[index] = (-len(set(typed) - set(argv)), len(set(typed) & set(argv)))
    best = [index for index, fit in fits.items() if fit == max(fits.values())]
    return best[0] if len(best) == 1 else None


def runs_several_trials(command: Sequence[str], stage: int | None) -> str | None:
    """Return the word by which the command that trains says that it runs several trials or folds, if it has one."""
    position = shell_string_position(command)
    if position is not None:
        commands = [words for words, _ in simple_commands(command[position])]
        if stage is None or stage >= len(commands):
            return next(filter(None, (runs_several_trials(words, None) for words in commands)), None)
        loops = [words[0] for words in commands[: stage + 1] if words[0] in ("for", "done")]
        return "for" if loops[-1:] == ["for"] else runs_several_trials(commands[stage], None)
    own = command[script_arguments_start(command) :]
    if any(re.fullmatch(r"[+~]*[\w.@/]+=(?:[^\[{'\"]*,.*|(?:range|choice|glob|interval)\(.*)", word) for word in own):
        return next((word for word in own if word in ("-m", "--multirun", "hydra.mode=MULTIRUN")), None)
    counts = (each for each in options(own) if re.fullmatch(_TRIAL_COUNT, each.name) and (each.value or "").isdecimal())
    typed = next((own[each.position] for each in counts if int(each.value or 0) > 1 and not picks_one_trial(own)), None)
    return typed or next((word for word in own if word == "--multirun"), None)


def picks_one_trial(command: Sequence[str]) -> bool:
    named = (option.name for words in innermost_commands(command) for option in options(words))
    return any(re.fullmatch(r"(?:\w+\.)*(?:fold|trial|split)(?:_id|_idx|_index)?", name) for name in named)


def mentions_resume(command: Sequence[str]) -> bool:
    """Whether the command asks its script to resume, in any way that is known."""
    for words in innermost_commands(command):
        for option in options(words, script_arguments_start(words)):
            named = re.search(r"(?i)^(?!no_).*(?:\b|_|auto)resume", option.name) or re.fullmatch(_RESUMES, option.name)
            if named and (option.value or "").lower() not in ("false", "0", "no", "never", "none", "null"):
                return True
            if option.name == "load" and any(o.name == "save" and o.value == option.value for o in options(words)):
                return True  # Megatron's way
    return False


def names_checkpoint(command: Sequence[str], resume_args: Sequence[str], checkpoint: str) -> bool:
    """Whether the restart's command line has the checkpoint in it: filled in, or as typed after a resume flag."""
    restart = with_resume_arguments(command, resume_args, checkpoint)
    options_typed = (each for words in innermost_commands(restart) for each in options(words))
    values = (each.value for each in options_typed if each.value and re.fullmatch(_RESUMES, each.name))
    is_typed = any(f"/{checkpoint}".endswith(f"/{os.path.normpath(value)}") for value in values)
    return is_typed or any(checkpoint in word for word in restart)


def reads_checkpoint_variable(command: Sequence[str], cwd: str, root: str = "") -> bool:
    """Whether the command, or a script that it names, spells $STALLWATCH_CHECKPOINT. This opens files."""
    for word in (word for words in innermost_commands(command) for word in words):
        if word.endswith((".py", ".sh")) and os.path.isfile(path := root + os.path.join(cwd, word)):
            with contextlib.suppress(OSError), open(path, "rb") as script:
                if _VARIABLE.encode() in script.read(_LONGEST_SCRIPT):
                    return True
    return any(_VARIABLE in word for word in command)


def _edits(words: Sequence[str], resume_args: Sequence[str], checkpoint: str, stages: Sequence[int] = ()) -> _Edits:
    """Plan the edits to a command, which may run a shell string."""
    position = shell_string_position(words)
    if position is None:
        return _added(words, resume_args, checkpoint) if resume_args else _updated(words, checkpoint)
    if re.search(r"\$\{?[@*]", words[position]):
        # The string passes its arguments on. The first after it is $0, which is not among them.
        passed = words[position + 1 :] or [words[0]]
        edits = {position + 1 + index: new for index, new in _edits(passed, resume_args, checkpoint).items()}
        typed = {option.name for inner in simple_commands(words[position]) for option in options(inner.words)}
        if edits and typed.isdisjoint(option.name for option in options(resume_args)):
            return edits if words[position + 1 :] else {len(words): [words[0], *edits[len(words) + 1]]}
    return {position: [_edited_string(words[position], resume_args, checkpoint, stages)]}


def _edited_string(script: str, resume_args: Sequence[str], checkpoint: str, stages: Sequence[int]) -> str:
    """Add the arguments to the command that trains, inside a `bash -c` string: a shell drops those after it."""
    commands = simple_commands(script)
    if not commands:
        return script
    names = {option.name for option in options(resume_args)}
    command = max(reversed(commands), key=lambda command: _likeness_to_training(command.words, names))
    if stages and stages[-1] < len(commands):
        _, is_no_chore, takes_flag, trains, *_ = _likeness_to_training(commands[stages[-1]].words, names)
        if command is not commands[stages[-1]] and not (is_no_chore or takes_flag or trains):
            return script  # initial weights that a conversion wrote, say
        command = commands[stages[-1]]
    for index, new in sorted(_edits(command.words, resume_args, checkpoint).items(), reverse=True):
        if index == len(command.words):
            end = command.spans[-1][1]
            script = f"{script[:end]} {shlex.join(new)}{script[end:]}"
        elif new != [command.words[index]]:
            start, end = command.spans[index]
            script = script[:start] + shlex.join(new) + script[end:]
    for start, end in reversed(_finished(script, commands, stages)):
        script = f"{script[:start]}true {script[end:]}"
    return script


def _finished(script: str, commands: list[ShellCommand], stages: Sequence[int]) -> list[tuple[int, int]]:
    """Return the spans of the earlier trainings that need not run again: `a && b` reaches b only if a succeeded."""
    if not stages or stages[-1] >= len(commands) or "||" in script[: commands[stages[-1]].spans[0][0]]:
        return []
    chain, spans = commands[: stages[-1] + 1], []
    if any(re.fullmatch(_UNDOES_OR_BRANCHES, command.words[0]) for command in chain):
        return []
    for index, (command, following) in enumerate(pairwise(chain)):
        end = command.spans[-1][1]
        link = re.match(_THEN_ON_SUCCESS, script[end : following.spans[0][0]])
        if link and index in stages:
            spans.append((command.spans[0][0], end + link.end()))
        elif not link and (spans or index in stages):
            return []
    return spans


def _likeness_to_training(words: list[str], resume_names: set[str]) -> tuple[bool, ...]:
    """Rank a command of a shell string: the likeliest to be the training is highest."""
    program = next((word for word in words if not re.fullmatch(r"\w+=.*|exec|time|then|do|else|\{", word)), "cd")
    start = script_arguments_start(words)
    launch = " ".join([*map(os.path.basename, words[:start]), *(words[1:2] if start == 1 else [])])
    chores = r"cd|echo|tee|export|source|\.|set|mkdir|rm|cp|mv|ls|cat|grep|touch|sleep|wait|exit|done|fi|for|\}|pip3?"
    return (
        not re.fullmatch(chores, program),
        not re.search(r"eval|test|predict|infer|export|convert|prep|upload|download", launch),
        any(option.name in resume_names for option in options(words, start)),
        bool(re.search(r"train|fine_?tune|fit\b|sft", launch)),
        bool(re.search(r"torchrun|torch\.distributed|deepspeed|accelerate|composer|mpirun|srun", launch)),
        bool(re.search(r"python|\.py\b|\.sh\b", launch)),
    )


def _added(words: Sequence[str], resume_args: Sequence[str], checkpoint: str) -> _Edits:
    """Plan the edits that add `resume_args`, in place of any options of the same name."""
    start = script_arguments_start(words)
    typed = list(options(words, start))
    wanted = {option.position: option for option in options(resume_args)}
    # `--set key=value` is one group, named by its key.
    carriers = {p for p, o in wanted.items() if re.fullmatch(_CARRIERS, o.name) and o.value is None and p + 1 in wanted}
    bounds = sorted({0, *wanted, len(resume_args)} - {position + 1 for position in carriers})
    edits: _Edits = {}
    appended = []
    for begin, end in pairwise(bounds):
        group = [_filled(word, checkpoint) for word in resume_args[begin:end]]
        option = wanted.get(begin + 1 if begin in carriers else begin)
        same = [other for other in typed if option and other.name == option.name]
        if option and option.value is None and any(not other.joined for other in same):
            continue  # the switch is there already, and the word after it may be no value of its
        for other in same:
            edits |= {other.position + offset: [] for offset in range(other.width)}
        if same:
            first, *rest = group[1:] if begin in carriers else group
            edits[same[0].position] = [_with_hydra_prefix(first, words[same[0].position]), *rest]
        else:
            appended += group
    if appended:
        # After the script's own `--`, a flag would be read as a file's name.
        end = words.index("--", start) if start > 1 and "--" in words[start:] else len(words)
        # So would one after overrides that a parser takes as the remainder, as in `SOLVER.MAX_ITER 40`.
        flags = [index for index in range(start, end) if words[index].startswith("--") and index not in edits]
        overrides = flags and any(re.fullmatch(_OVERRIDE, word) for word in words[flags[-1] + 1 : end])
        if overrides and appended[0].startswith("--") and not any("=" in word for word in appended[1:]):
            end = flags[-1]
        edits[end] = [*appended, *words[end : end + 1]]
    return edits


def _with_hydra_prefix(word: str, typed: str) -> str:
    """Copy the `+` prefix that the user typed. Hydra needs it exactly when its configuration lacks the key."""
    if word.startswith("-") or typed.startswith("-"):
        return word
    return typed[: len(typed) - len(typed.lstrip("+"))] + word.lstrip("+")


def _filled(word: str, checkpoint: str) -> str:
    # Hydra cannot read key=epoch=3.ckpt unless the value is in quotes.
    if "=" in checkpoint and re.fullmatch(r"\+{0,2}[a-z_][\w.]*=\{checkpoint\}", word):
        checkpoint = f"'{checkpoint}'"
    return word.replace("{checkpoint}", checkpoint)


def _updated(words: Sequence[str], checkpoint: str) -> _Edits:
    """Point the user's own resume flag at `checkpoint`. As typed, every restart would go back to the same one."""
    edits = {}
    for option in options(words, script_arguments_start(words)):
        if not _names_an_earlier_checkpoint(option, checkpoint):
            continue
        if option.joined:
            edits[option.position] = [_filled(words[option.position].partition("=")[0] + "={checkpoint}", checkpoint)]
        else:
            edits[option.position + 1] = [checkpoint]
    return edits


def _names_an_earlier_checkpoint(option: Option, checkpoint: str) -> bool:
    value = (option.value or "").strip("'\"")
    if "$" in value or not re.search(rf"/|{_WEIGHT_FILE}|^(?:checkpoint|ckpt|step|epoch)[-_]?[0-9]+$", value):
        return False  # a word such as `auto` or `latest`: the script picks for itself
    old, new = os.path.abspath(os.path.expanduser(value)), os.path.abspath(checkpoint)
    if os.path.commonpath([old, new]) == old:
        return False  # the directory that the script searches, or the file that it overwrites
    if bool(re.search(_WEIGHT_FILE, old)) != bool(re.search(_WEIGHT_FILE, new)):
        return False  # the flag wants a file and this is a directory, or the reverse
    if re.fullmatch(_RESUMES, option.name):
        return True
    return bool(re.fullmatch(_MAY_RESUME, option.name)) and os.path.dirname(old) == os.path.dirname(new)
