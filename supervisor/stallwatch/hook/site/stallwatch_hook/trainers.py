"""Tells the supervisor where a known trainer saves, and hands that trainer the checkpoint on a restart."""

from __future__ import annotations

import os
from _functools import partial  # type: ignore[import-not-found]

from . import channel, handover, imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    # Given a call's arguments by name, returns those to change.
    Amend = Callable[[Any, dict[str, Any]], dict[str, Any]]
    Ended = Callable[[Any], None]


def install() -> None:
    def amend(module_name: str, class_name: str, method: str, changes: Amend, ended: Ended | None = None) -> None:
        imports.after_import(module_name, lambda module: _wrap(getattr(module, class_name), method, changes, ended))

    amend("transformers.trainer", "Trainer", "train", _transformers, _transformers_ended)
    amend("composer.trainer.trainer", "Trainer", "__init__", _composer)
    # Not `fit` itself: only here, within it, has Lightning attached every callback and agreed on the directory among
    # the ranks. Asking a logger for its directory any earlier can start an experiment on a server.
    restore = "_restore_modules_and_callbacks"
    for package in ("lightning.pytorch", "pytorch_lightning"):
        amend(package + ".trainer.connectors.checkpoint_connector", "_CheckpointConnector", restore, _lightning)
        amend(package + ".trainer.connectors.checkpoint_connector", "CheckpointConnector", restore, _lightning)
        amend(package + ".trainer.trainer", "Trainer", restore, _lightning)
        amend(package + ".trainer.trainer", "Trainer", "fit", lambda *_: {}, _lightning_ended)


def _wrap(owner: Any, method: str, changes: Amend, ended: Ended | None) -> None:
    import functools
    import inspect

    original = getattr(owner, method)

    @functools.wraps(original)
    def with_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            call = inspect.signature(original).bind(self, *args, **kwargs)
            passed = set(call.arguments)
            call.apply_defaults()
            changed = changes(self, dict(call.arguments))
            if changed:
                call.arguments.update((name, changed[name]) for name in changed if name in call.arguments)
                for name in set(call.arguments) - passed - set(changed):
                    del call.arguments[name]
                args, kwargs = call.args[1:], call.kwargs
        except Exception:  # a release that we do not know: the call goes on as the script made it
            pass
        result = original(self, *args, **kwargs)
        try:
            if ended:
                ended(self)
        except AttributeError:  # the same
            pass
        return result

    setattr(owner, method, with_checkpoint)


def _transformers(trainer: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    if arguments.get("trial") is not None:  # each trial of a search is another model
        return {}
    given = arguments["resume_from_checkpoint"]
    training = handover.Training("transformers", trainer.args.output_dir, trainer.args.process_index)
    checkpoint = training.begin(given, lambda path: os.path.isfile(os.path.join(path, "trainer_state.json")))
    return {"resume_from_checkpoint": checkpoint} if checkpoint else {}


def _transformers_ended(trainer: Any) -> None:
    channel.notify("trained", step=int(trainer.state.global_step))


def _lightning_ended(trainer: Any) -> None:
    if not (_is_tuning(trainer) or trainer.fast_dev_run):
        # Its checkpoint does not say that it has stopped early, so it would train on from there.
        channel.notify("trained", step=int(trainer.global_step), reason="early" if trainer.should_stop else "")


def _is_tuning(trainer: Any) -> bool:
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def _lightning(connector: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    trainer = getattr(connector, "trainer", connector)
    if trainer.state.fn != "fit" or _is_tuning(trainer):
        return {}
    savers: dict[str, Any] = {}
    for callback in trainer.checkpoint_callbacks:
        # Lightning refuses to continue from a checkpoint that has no optimizer.
        if getattr(callback, "dirpath", None) and not getattr(callback, "save_weights_only", False):
            savers.setdefault(str(callback.dirpath), []).append((getattr(callback, "filename", "") or "").count("/"))
    changes: dict[str, Any] = {}
    for directory, depths in savers.items():
        versioned = _is_versioned(directory, trainer.loggers)
        training = handover.Training("lightning", directory, trainer.global_rank, max(depths), versioned)
        continues = bool(trainer.global_step or trainer.current_epoch)
        checkpoint = training.begin(arguments["checkpoint_path"], lambda path: path.endswith(".ckpt"), continues)
        if checkpoint:
            # The job's own file. Left to torch, it is refused if a hyper-parameter is any object of the job's.
            changes = {"checkpoint_path": checkpoint, "weights_only": bool(arguments.get("weights_only"))}
    handed = os.environ.get("STALLWATCH_CHECKPOINT")  # the command's own resume flag may name it already
    is_resumed = bool(changes) or (handed is not None and str(arguments["checkpoint_path"]) == handed)
    for callback in trainer.checkpoint_callbacks if is_resumed else ():
        # A release without that method would delete the best model from the earlier directory.
        if getattr(callback, "monitor", None) and hasattr(callback, "_should_remove_checkpoint"):
            callback.load_state_dict = partial(_load_with_scores, callback)
    return changes


def _load_with_scores(callback: Any, state: dict[str, Any]) -> None:
    """In a new directory, ModelCheckpoint would forget its scores, and take the next model for the best."""
    del callback.load_state_dict
    if state.get("dirpath") != callback.dirpath and os.path.exists(state.get("best_model_path") or ""):
        state = {**state, "dirpath": callback.dirpath, "last_model_path": ""}
    callback.load_state_dict(state)


def _is_versioned(directory: str, loggers: list[Any]) -> bool:
    """Whether the directory is NAME/VERSION/checkpoints, where each start gets a new version."""
    import re

    # A number, or a tracker's random id. Only rank 0 may ask a logger, and all ranks must come to one answer.
    trackers = ("Wandb", "MLFlow", "Comet", "Neptune", "Aim")
    tracked = any(base.__name__.startswith(trackers) for logger in loggers[:1] for base in type(logger).__mro__)
    version = r"version_\d+|[a-z0-9]{8}|[0-9a-f]{24,32}|[A-Z0-9]+-\d+" if tracked else r"version_\d+"
    return re.search(rf"(?:^|/)(?:{version})/checkpoints/?$", directory) is not None


def _composer(trainer: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    directory, filename = arguments["save_folder"], arguments["save_filename"]
    callbacks = arguments["callbacks"]
    for callback in reversed(callbacks) if isinstance(callbacks, (list, tuple)) else [callbacks]:
        if type(callback).__name__ == "CheckpointSaver":
            directory, filename = callback.folder, callback.filename.filename
    run_name = arguments["run_name"] or os.environ.get("COMPOSER_RUN_NAME") or os.environ.get("RUN_NAME")
    directory = str(directory or "").replace("{run_name}", run_name or "{run_name}")
    if not directory or "{" in directory or arguments["save_weights_only"]:  # a made-up run name is new on each start
        return {}
    training = handover.Training("composer", directory, int(os.environ.get("RANK", "0")), str(filename).count("/"))
    checkpoint = training.begin(arguments["load_path"], _is_composers, bool(arguments["autoresume"]))
    if not checkpoint:
        return {}
    # The script's options for loading were meant for its initial weights; Composer's autoresume drops them too.
    dropped = dict.fromkeys(("load_object_store", "load_ignore_keys", "load_exclude_algorithms"))
    # After a step back, Composer would refuse to start beside the later checkpoint that was rejected.
    return {"load_path": checkpoint, "load_weights_only": False, "autoresume": False, "save_overwrite": True, **dropped}


def _is_composers(path: str) -> bool:
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, ".metadata"))
    return not {"pt", "tar", "tgz"}.isdisjoint(os.path.basename(path).split(".")[-2:])
