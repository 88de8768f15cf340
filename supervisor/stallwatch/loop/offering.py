"""The variables by which each script and trainer of an attempt finds its own checkpoint."""

from collections.abc import Sequence
from functools import partial

from stallwatch.checkpoints.arguments import STAGES_VARIABLE, with_resume_arguments
from stallwatch.model.checkpoints import Checkpoint, CheckpointChoice
from stallwatch.model.run import Run
from stallwatch.model.saves import SaveHistory
from stallwatch.system import mounts

_MAX_SCRIPTS = 32


def how_given(
    checkpoint: Checkpoint, command: Sequence[str], resume_args: Sequence[str], history: SaveHistory
) -> dict[str, str]:
    """Tell the hook how the checkpoint gets to the job, if every training in that can see it."""
    path = mounts.to_theirs(checkpoint.path, history.mounts)
    edited = with_resume_arguments(command, resume_args, path)
    if edited != list(command) and any(path in word for word in edited):
        return {"STALLWATCH_GIVEN": f"argument {path}"}
    return {"STALLWATCH_GIVEN": "variable"} if history.reads_variable else {}


def checkpoint_variables(checkpoint: Checkpoint, choice: CheckpointChoice, run: Run) -> dict[str, str]:
    """The paths in them are as the job sees them."""
    history, for_job = run.saves, partial(mounts.to_theirs, mounts=run.saves.mounts)
    others = [f"{script} {for_job(path)}" for script, path in choice.by_script.items()]
    writers = {script.partition(":")[0] for script in (choice.script, *choice.by_script)}
    without = [script for script in history.earlier_scripts if script not in writers]
    found = {
        "STALLWATCH_CHECKPOINT": for_job(checkpoint.path),
        "STALLWATCH_WRITERS": "\n".join([choice.script, *others[:_MAX_SCRIPTS], *without]),
    }
    # A script may fail on a trainer that has nothing left to do, say for want of its metrics.
    failed_at_once = any(each.cause == "user-error" and not each.step for each in run.incidents[-1:])
    if history.finished and not failed_at_once:
        found["STALLWATCH_FINISHED"] = "\n".join(for_job(each.paths[0]) for each in history.finished.values())
    if choice.stage is not None:
        stages = [*(stage for stage in choice.earlier_stages if stage < choice.stage), choice.stage]
        found[STAGES_VARIABLE] = ",".join(map(str, stages))
    return found
