"""Reads the job's shell code, to tell what its exit status is worth and whether it has more to run."""

import os
import re
from collections.abc import Iterator, Sequence

from stallwatch.checkpoints.command_line import script_arguments_start, shell_string_position, simple_commands
from stallwatch.loop.sources import Source
from stallwatch.model.snapshot import Process, Snapshot

_SHELL = re.compile(r"(?:ba|da|z|k|a)?sh")
_RUNS_MANY = ("make", "xargs", "parallel")
_NO_WORK = re.compile(r"echo|printf|date|exit|true|:|wait|set|fi|esac|\}|tee|grep|sed|awk|cat|ts|tail|\w+=.*")


def shell_code(command: Sequence[str], sources: Sequence[Source]) -> str:
    """Return the command's shell string and shell scripts, without comment lines."""
    position = shell_string_position(command)
    texts = [
        *([] if position is None else [command[position]]),
        *(each.text for each in sources if each.kind == "shell"),
    ]
    return re.sub(r"(?m)^\s*#.*", "", "\n".join(texts))


def handles_failures(code: str) -> bool:
    return bool(re.search(r"\|\||\$\?|\b(?:until|break)\b|\b(?:if|while) +(?:! +)?\S*(?:python|torchrun)", code))


def may_fall_back(code: str) -> bool:
    """Whether a failure may lead to another try. `|| echo failed` only hides it."""
    return handles_failures(re.sub(r"\|\|\s*(?:echo|printf|true|:|continue)(?![\w.-])[^;&|\n]*", "", code))


def asks_to_resume(code: str, script: str = "") -> bool:
    """Whether the code speaks of resuming, other than in the commands that run only other scripts than this one."""
    for command in reversed(simple_commands(code) if script else []):
        named = {os.path.basename(word) for word in command.words if word.endswith(".py")}
        if named and script not in named and not any("$" in name for name in named):
            code = code[: command.spans[0][0]] + code[command.spans[-1][1] :]
    return bool(re.search(r"(?i)[-_.]resume|\sresume\w*=", code))


def ends_its_scripts(code: str) -> bool:
    return bool(re.search(r"\b(?:timeout|p?kill|killall)\s", code))


def reported_killed(output: str) -> list[int]:
    """List the pids in bash's notices of a death by a signal: "run.sh: line 4: 812 Killed    python eval.py"."""
    return [
        int(pid) for pid in re.findall(r": line \d+: +(\d{1,8}) (?:Killed|Segmentation|Aborted|Bus|Illegal)", output)
    ]


def may_have_more_to_run(snapshots: Sequence[Snapshot], sources: Sequence[Source], last_script: str) -> bool:
    """Whether any shell of the job may have work left after the command that it waits for."""
    for snapshot in snapshots:
        for shell in (each for each in snapshot.processes if each.role == "launcher" and each.command):
            program = os.path.basename(shell.command[0])
            if program in _RUNS_MANY:
                return True
            if _SHELL.fullmatch(program) and not _at_last_command(shell, snapshot, sources, last_script):
                return True
    return False


def _at_last_command(shell: Process, snapshot: Snapshot, sources: Sequence[Source], last_script: str) -> bool:
    position, names = shell_string_position(shell.command), [os.path.basename(word) for word in shell.command]
    scripts = (each.text for each in sources if each.kind == "shell" and os.path.basename(each.path) in names)
    code = next(scripts, "") if position is None else shell.command[position]
    commands = [words for each in simple_commands(code) if (words := _work_in(each.words))]
    others = [each.command for each in snapshot.processes if each.command != shell.command]
    running = {last_script, *(os.path.basename(word) for command in others for word in command)}
    matches = [index for index, words in enumerate(commands) if _may_be(words, running, bool(snapshot.ranks))]
    return matches == [len(commands) - 1]


def _work_in(words: list[str]) -> list[str]:
    while words[1:] and re.fullmatch(r"\w+=.*|then|else|do|\{|time|exec", words[0]):
        words = words[1:]
    return [] if _NO_WORK.fullmatch(words[0]) else words


def _may_be(words: list[str], running: set[str], with_arguments: bool) -> bool:
    """Whether a command, as it is written, may be the one that runs."""
    start = script_arguments_start(words)
    return all(word in running for word in _literal(words[start - 1 : None if with_arguments else start]))


def _literal(words: list[str]) -> Iterator[str]:
    return (name for word in words if not re.search(r"[$*?`]", name := os.path.basename(word)))
