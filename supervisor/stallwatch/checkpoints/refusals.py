"""The reasons for which a job is not started over its checkpoints, or is stopped. Each says what to do instead."""

import re
from collections.abc import Sequence

from stallwatch.checkpoints import copy_out, loops
from stallwatch.checkpoints.arguments import picks_one_trial, runs_several_trials, with_resume_arguments
from stallwatch.checkpoints.command_line import simple_commands
from stallwatch.model.checkpoints import CheckpointChoice
from stallwatch.system.text import abridge

_ANYWAY = "or --set checkpoints.verify_resume=false to start anyway"
_BACKUP = r"(?i)(?<![a-z])(old|bak|backup|prev(ious)?)(?![a-z])"


def of_shared_argument(
    command: Sequence[str],
    resume_args: Sequence[str],
    choice: CheckpointChoice,
    shell_code: str = "",
    python: Sequence[str] = (),
) -> str | None:
    """Refuse to put a checkpoint on a command line that several trainings read. `python` has its main script."""
    checkpoint, word = choice.checkpoint, runs_several_trials(command, choice.stage)
    if checkpoint is None or (edited := with_resume_arguments(command, resume_args, checkpoint.path)) == list(command):
        return None
    is_named = any(checkpoint.path in each for each in edited)
    if is_named and not picks_one_trial(command):
        word = word or loops.in_shell(shell_code) or loops.in_python(python, checkpoint.path)
    if not (word or choice.rivals):
        return None
    sign = f"it has also saved to {choice.rivals[0]}" if choice.rivals else f"it has `{word}`"
    if not is_named:
        return (
            f"the command runs several trainings ({sign}), and its resume argument would reach all of them. "
            "Run each under a stallwatch of its own or, if each then loads its own checkpoint, put it in the command"
        )
    return (
        f"the command runs several trainings ({sign}), and an argument that names {checkpoint.path} would give "
        "that state to all of them. Run each under a stallwatch of its own, or drop the resume argument and let "
        "each load its own checkpoint"
    )


def of_backup_rotation(shell_code: str) -> str | None:
    """Refuse to run shell code again that makes room for each start by deleting the start before the last."""
    commands = [each.words for each in simple_commands(shell_code)]
    removed: set[str] = set()
    for index, words in enumerate(commands):
        program, *operands = [word for word in words if not re.fullmatch(r"-.*|then|else|do|\{", word)] or [""]
        removed |= {each.rstrip("/") for each in operands} if program == "rm" else set()
        if program != "mv" or len(operands) != 2 or re.search(r"(?i)resume|STALLWATCH_", shell_code):
            continue
        source, backup = (each.rstrip("/") for each in operands)
        is_backup = backup in removed and (backup.startswith(source) or re.search(_BACKUP, backup))
        if is_backup and any(re.search(copy_out.LAUNCH, " ".join(each)) for each in commands[index:]):
            return (
                f"a restart would delete {backup}, the experiment before this one, and move {source} there. "
                f"Have the script skip that when $STALLWATCH_ATTEMPT is above 0, {_ANYWAY}"
            )
    return None


def of_copy_out(shell_code: str, saves_are_gone: bool, resumes: bool) -> str | None:
    """Refuse to run shell code again that would copy a new attempt's results over those of the last."""
    copy = copy_out.find(shell_code)
    if copy is None or not (saves_are_gone or (copy.after_failure and (copy.replaces or not resumes))):
        return None
    return (
        f"its script copies the job's saves to {copy.destination}, and a restart would replace them with a new "
        f"attempt's. Have the script copy them back before it trains, or save there directly, {_ANYWAY}"
    )


def of_unknown_format(path: str) -> str:
    return (
        f"{path} has a name or format that stallwatch does not know, so the job would start without --resume-args, "
        f"and might overwrite its saves. Set checkpoints.glob to match their names, {_ANYWAY}"
    )


def of_destruction(paths: Sequence[str]) -> str:
    return (
        f"the restarted job has overwritten or removed {abridge(paths)}, and was not seen to load its checkpoint. "
        f"Have the script keep its saves and resume, as by --resume-args '--your-flag {{checkpoint}}', {_ANYWAY}"
    )


def of_mixup(seen: str) -> str:
    return (
        f"{seen}. So one training's state can reach another. Run each under a stallwatch of its own, "
        f"or have each save under its own name and load only its own checkpoint, {_ANYWAY}"
    )


def of_unprotected(path: str, problem: str) -> str:
    return (
        f"{path} cannot be protected ({problem}), and nothing shows that the job resumes from it. "
        f"Give --resume-args '--your-flag {{checkpoint}}', {_ANYWAY}"
    )


def of_unprotected_earlier_run(path: str, problem: str) -> str:
    return (
        f"{path}, of the run before, cannot be protected ({problem}), and a new run may overwrite it. "
        f"Give --set checkpoints.adopt=true to go on from it, {_ANYWAY}"
    )
