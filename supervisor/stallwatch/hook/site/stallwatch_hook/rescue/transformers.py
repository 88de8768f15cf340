"""Rescues Hugging Face's Trainer and its subclasses: alone, under DDP, DeepSpeed or FSDP2.

Tested on Transformers 5.17 and 5.27.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import os
import sys
import types

from . import deepspeed, keeper, randomness, transformers_callbacks, transformers_resume
from .adapter import Adapter, Declined, on_this_thread, replaced, require

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    from .adapter import Writing
    from .boundaries import Boundary

_PRIVATE = (
    "_save_checkpoint",
    "_get_output_dir",
    "_save",
    "_save_rng_state",
    "_save_optimizer_and_scheduler",
    "_evaluate",
)
_MARKED = {
    "on_train_begin",
    "on_step_begin",
    "on_pre_optimizer_step",
    "on_step_end",
    "on_evaluate",
    "on_save",
    "on_epoch_end",
    "on_train_end",
}
_BEST = ("best_metric", "best_global_step", "best_model_checkpoint")


class _TrainCall:
    """The outermost call of `train`."""

    def __init__(self, trainer: Any, ignore_keys: Any) -> None:
        self.trainer, self.ignore_keys = trainer, ignore_keys
        self.undo = contextlib.ExitStack()
        self.is_evaluating = False


_trainings: list[_TrainCall] = []  # one at most


def install(module: Any) -> None:
    train, call_event = module.Trainer.train, module.CallbackHandler.call_event

    @functools.wraps(train)
    def kept_train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _trainings or keeper.is_taken():
            return train(self, *args, **kwargs)
        with _keeping(_TrainCall(self, args[2] if len(args) > 2 else kwargs.get("ignore_keys_for_eval"))):
            return train(self, *args, **kwargs)

    @functools.wraps(call_event)
    def marked_call_event(self: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        is_marked = event in _MARKED and _trainings and _trainings[0].trainer.callback_handler is self
        if not is_marked or keeper.is_taken():
            return call_event(self, event, *args, **kwargs)
        _before(event, _trainings[0].trainer)
        control = call_event(self, event, *args, **kwargs)
        _after(event, _trainings[0])
        return control

    module.Trainer.train, module.CallbackHandler.call_event = kept_train, marked_call_event


@contextlib.contextmanager
def _keeping(training: _TrainCall) -> Iterator[None]:
    _trainings.append(training)
    try:
        yield
    except BaseException as error:
        if keeper.current and not keeper.is_taken():
            keeper.current.after_failure(error)
        raise
    finally:
        _trainings.clear()
        with training.undo:
            if not keeper.is_taken():
                keeper.end()


def _before(event: str, trainer: Any) -> None:
    kept = keeper.current
    if kept and event == "on_step_end":
        if not (kept.is_updating or kept.problem):
            kept.give_up(Declined(f"{_version()} does not announce its updates, as the versions that were tested do"))
        kept.after_update(trainer.state.global_step)
    elif kept and event == "on_save":
        kept.is_saving = False
    elif event == "on_train_end":
        keeper.end()


def _after(event: str, training: _TrainCall) -> None:
    kept, trainer = keeper.current, training.trainer
    if event == "on_train_begin":
        keeper.end()
        training.undo.close()  # a search for a batch size begins several times
        transformers_resume.finish_step(trainer, training.ignore_keys, training.undo)
        keeper.begin(lambda: _TrainerAdapter(training), trainer.state.global_step)
    elif kept and event == "on_pre_optimizer_step":
        kept.before_update()
    elif kept and event in ("on_step_end", "on_evaluate", "on_epoch_end"):
        if not training.is_evaluating and (event != "on_step_end" or kept.adapter.has_own_hooks):
            kept.refresh()
        kept.is_saving = bool(trainer.control.should_save)
    elif kept and event == "on_step_begin":  # after the last step's evaluation and save
        kept.pause_if_wanted()


def _version() -> str:
    return f"Transformers {sys.modules['transformers'].__version__}"


class _TrainerAdapter(Adapter):
    framework = "transformers"

    def __init__(self, training: _TrainCall) -> None:
        self._training, trainer = training, training.trainer
        require(trainer, _version(), *_PRIVATE)
        if "state_dict" not in inspect.signature(trainer._save).parameters:
            raise Declined(f"this trainer's _save takes no state_dict, as that of {_version()} should")
        self._trainer, arguments = trainer, trainer.args
        self.rank, self.world = arguments.process_index, arguments.world_size
        self.directory = os.path.abspath(arguments.output_dir)
        self._engine: Any = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        self._require_supported()
        self.writers = "all" if self._engine is not None or trainer.is_fsdp_enabled else "one"
        self.rewinds = self.writers == "one" if self._engine is None else deepspeed.can_rewind(self._engine)
        self.module = trainer.model
        self.saves_frozen = not hasattr(trainer.model, "peft_config")
        self.has_own_hooks = any(
            not getattr(each.on_step_end, "__module__", "").startswith("transformers.")
            for each in trainer.callback_handler.callbacks
        )
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(replaced(trainer, "training_step", _noting_loss(trainer.training_step)))
        self._undo.enter_context(replaced(trainer, "_evaluate", _noting_evaluation(trainer._evaluate, training)))

    def close(self) -> None:
        self._undo.close()

    def optimizers(self) -> list[Any]:
        return deepspeed.optimizers_of(self._engine) if self._engine is not None else [self._trainer.optimizer]

    def snapshot(self) -> Any:
        state, scheduler = self._trainer.state, self._trainer.lr_scheduler
        schedule = scheduler.state_dict() if self.rewinds else None
        engine = deepspeed.counters_of(self._engine) if self.rewinds and self._engine is not None else None
        return vars(state).copy(), len(state.log_history), schedule, engine

    def entry(self, boundary: Boundary) -> str:
        if self.rank and self.writers == "one":
            for callback in transformers_callbacks.saving_weights(self._trainer):
                raise Declined(f"{type(callback).__name__} may save its weights only on rank 0")
        return f"checkpoint-{boundary.step}"

    def best(self) -> str:
        step = getattr(self._trainer.state, "best_global_step", None)
        return self._trainer.state.best_model_checkpoint or (f"checkpoint-{step}" if step else "")

    def write(self, writing: Writing) -> None:
        """Call the trainer's own save, on a twin that sees the boundary's state and saves to the staging directory."""
        twin, (_, _, schedule, engine_counters) = self._twin(writing), writing.boundary.counters
        if schedule is not None:
            twin.lr_scheduler = copy.copy(twin.lr_scheduler)  # its class decides whether DeepSpeed saves it
            twin.lr_scheduler.state_dict = lambda: schedule
        with contextlib.ExitStack() as stack:
            if self._engine is not None:
                stack.enter_context(deepspeed.without_gathering(self._engine))
                stack.enter_context(deepspeed.rewound(self._engine, writing, engine_counters))
                twin.save_model = functools.partial(self._save_deepspeed_model, twin)
            elif self.writers == "one":
                self._replace_state(twin, writing)
                stack.enter_context(on_this_thread(type(twin.args), "should_save", lambda _: True))
                models = sys.modules["transformers.modeling_utils"].PreTrainedModel
                stack.enter_context(on_this_thread(models, "should_save_on_this_rank", lambda *_, **__: True))
            wanted = inspect.signature(twin._save_checkpoint).parameters
            twin._save_checkpoint(twin.model_wrapped, **{"trial": None} if "trial" in wanted else {})
            handler = copy.copy(twin.callback_handler)
            handler.callbacks = transformers_callbacks.saving_weights(self._trainer)
            handler.on_save(twin.args, twin.state, twin.control)

    def _twin(self, writing: Writing) -> Any:
        trainer, step, (fields, logged, *_) = self._trainer, writing.boundary.step, writing.boundary.counters
        twin = copy.copy(trainer)
        twin.state, twin.control, twin.args = (copy.copy(each) for each in (twin.state, twin.control, twin.args))
        vars(twin.state).update(copy.deepcopy({**fields, "log_history": fields["log_history"][:logged]}))
        vars(twin.state).update((name, value) for name, value in vars(trainer.state).items() if name in _BEST)
        if getattr(twin.state, "best_global_step", None) == step:
            twin.state.best_model_checkpoint = os.path.join(trainer.args.output_dir, f"checkpoint-{step}")
        is_due = trainer.control.should_evaluate or self._training.is_evaluating
        twin.control.should_evaluate = is_due and trainer.state.global_step == step
        # A subclass may take its directory from these. With a strategy, the best checkpoint is looked for in there.
        vars(twin.args).update(output_dir=writing.staging, save_strategy=type(twin.args.save_strategy)("no"))
        twin._get_output_dir = lambda *_, **__: writing.staging
        twin._push_from_checkpoint = twin.store_flos = twin.create_model_card = lambda *_, **__: None
        twin._save_rng_state = functools.partial(self._save_random_states, writing)
        save = twin._save

        def save_with_true_arguments(*args: Any, **kwargs: Any) -> None:
            with replaced(twin, "args", trainer.args):
                save(*args, **kwargs)

        twin._save = save_with_true_arguments
        return twin

    def _require_supported(self) -> None:
        trainer, arguments = self._trainer, self._trainer.args
        kind = str(getattr(trainer.accelerator.distributed_type, "value", ""))
        if trainer.state.is_hyper_param_search:
            raise Declined("it is a trial of a hyper-parameter search")
        if any(word in str(arguments.optim).lower() for word in ("lomo", "layerwise")):
            raise Declined("its optimizer changes the weights during the backward pass")
        if arguments.save_on_each_node and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < self.world:
            raise Declined("it saves on each node's own disk")
        if arguments.save_only_model:
            raise Declined("save_only_model leaves the optimizer out of its checkpoints")
        if trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False):
            raise Declined("it uses the first version of FSDP")
        if "_save_checkpoint" in vars(trainer) or "save_model" in vars(trainer):
            raise Declined("the job has replaced a method of this trainer that saves")
        if self._engine is not None:
            deepspeed.require_supported(self._engine)
        elif not trainer.is_fsdp_enabled and (
            not (kind == "NO" or kind.startswith("MULTI_"))
            or any(hasattr(each, "_local_tensor") for each in trainer.model.parameters())
        ):
            raise Declined("its model is split among the ranks, in a way that was not tested")

    def _replace_state(self, twin: Any, writing: Writing) -> None:
        weights = twin.model.state_dict()
        weights.update((name, buffer) for name, buffer in writing.buffers.items() if name in weights)
        if self.saves_frozen:  # an adapter's save picks the few that it needs
            weights = writing.view.all_on_host(weights)
        optimizer = writing.view.all_on_host(writing.rewind(0, twin.optimizer.state_dict()))
        save = twin._save
        twin._save = lambda output_dir=None, state_dict=None: save(output_dir, state_dict=state_dict or weights)
        twin.optimizer = types.SimpleNamespace(state_dict=lambda: optimizer)

    def _save_deepspeed_model(self, twin: Any, directory: str, **_: Any) -> None:
        """Save the weights as Trainer does beside DeepSpeed's files. At stage 3, those files are their only copy."""
        os.makedirs(directory, exist_ok=True)
        if not twin.args.should_save:
            return
        if self._engine.zero_optimization_stage() < 3:
            twin._save(directory, state_dict={name: each.clone() for name, each in twin.model.state_dict().items()})
        else:
            sys.modules["torch"].save(self._trainer.args, os.path.join(directory, "training_args.bin"))
            if hasattr(getattr(twin.model, "config", None), "save_pretrained"):
                twin.model.config.save_pretrained(directory)

    def _save_random_states(self, writing: Writing, directory: str) -> None:
        torch, numpy = sys.modules["torch"], sys.modules["numpy"]
        os.makedirs(directory, exist_ok=True)
        for rank in range(self.world) if self.writers == "one" else [self.rank]:
            state = writing.random_states.get(rank) or writing.random_states[self.rank]
            name, key, *rest = state["numpy"]
            saved = {
                "python": state["python"],
                "numpy": (name, numpy.frombuffer(key, dtype=numpy.uint32).copy(), *rest),
                "cpu": randomness.to_tensor(state["cpu"]),
            }
            if "cuda" in state:  # a rank draws only on its own device, whichever that is after the restart
                cuda, is_distributed = randomness.to_tensor(state["cuda"]), self._trainer.args.parallel_mode.value
                saved["cuda"] = [cuda] * torch.cuda.device_count() if is_distributed == "distributed" else cuda
            torch.save(saved, os.path.join(directory, f"rng_state_{rank}.pth" if self.world > 1 else "rng_state.pth"))


def _noting_evaluation(evaluate: Any, training: _TrainCall) -> Any:
    """An evaluation ends only after its callbacks, and after the step of a scheduler that follows the metric."""

    @functools.wraps(evaluate)
    def noted(*args: Any, **kwargs: Any) -> Any:
        training.is_evaluating = True
        metrics = evaluate(*args, **kwargs)
        training.is_evaluating = False
        if keeper.current:
            keeper.current.refresh()
        return metrics

    return noted


def _noting_loss(training_step: Any) -> Any:
    @functools.wraps(training_step)
    def noted(*args: Any, **kwargs: Any) -> Any:
        loss = training_step(*args, **kwargs)
        if keeper.current:
            keeper.current.after_backward(loss)
        return loss

    return noted
