"""The Trainer goes on through its own resume_from_checkpoint, which works out the epoch and skips what is done.

Only the Trainer's state is a file for it to read. Weights and the rest come from our checkpoint: its own save would
copy them, draw progress bars, write frozen weights each time, and refuse a plain module with tied weights.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from colabguard.frameworks import _trainers
from colabguard.frameworks.transformers.sizes import base, written_size
from colabguard.probe import Probe
from colabguard.resume import signatures
from colabguard.resume.aspects import Aspect
from colabguard.resume.calls import Call
from colabguard.state import settings

_SETTINGS = ("num_train_epochs", "max_steps", "learning_rate", "weight_decay", "optim", "lr_scheduler_type", "seed")
_SETTINGS += ("data_seed", "warmup_steps", "warmup_ratio", "max_grad_norm", "adam_beta1", "adam_beta2")  # type: ignore[assignment]
_TOTALS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")
_ORDERLY = ("SeedableRandomSampler", "SequentialSampler")  # their order depends on the epoch alone


class Session:
    """One call of train()."""

    def __init__(self, trainer: Any, probe: Probe) -> None:
        self.trainer = trainer
        what = f"{_trainers.named(trainer, 'trainer')[0]}.train()"
        identity = {"setup": Aspect(_setup(trainer)), "layout": _layout(trainer)}
        self.call = Call(probe, what, identity, _trainers.bytes_to_save(trainer.model))
        self.saved = self.call.load() or {}  # each part is dropped as it is used
        self.finished = self.saved.get("finished", False)
        self.epoch_over = self.orderly = False
        self.steps_per_epoch = 1
        self._trained: set[str] = set()

    def state_file(self) -> str:
        # With the old size it would warn, or go back to that size.
        state = {**self.saved["state"], "train_batch_size": self.trainer._train_batch_size}
        return json.dumps({**state, "log_history": [], "best_metric": None}, default=str)

    def put_weights(self) -> None:
        tensors = _tensors(self.trainer.model)
        with torch.no_grad():
            for name, value in self.saved.pop("weights").items():
                self._trained.add(name)
                if name in tensors and tensors[name].shape == value.shape:
                    tensors[name].copy_(value)

    def put_optimizer(self) -> None:
        for name, part in _stateful(self.trainer).items():
            part.load_state_dict(self.saved.pop(name))

    def put_random(self) -> None:
        settings.write(self.saved.pop("random", {}))

    def begun(self) -> None:
        """Put back the totals and records, after the callbacks have set themselves up, which may reset them."""
        trainer = self.trainer
        self._trained |= {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
        if self.saved:
            state = self.saved["state"]
            for name in ("log_history", "best_metric", "num_train_epochs"):
                setattr(trainer.state, name, state[name])
            vars(trainer).update(self.saved["totals"])
            _trainers.put_records(self._recorders(), self.saved["records"])
            if self.finished:
                self.put_random()

    def consider(self) -> None:
        """Save if it is due, after a step's or epoch's logging, evaluation and saving, which a resume would skip."""
        state, epoch_over, self.epoch_over = self.trainer.state, self.epoch_over, False
        stopping = self.trainer.control.should_training_stop
        epochs, within = divmod(state.global_step, self.steps_per_epoch)
        on_course = abs((state.epoch or 0) - state.global_step / self.steps_per_epoch) < 1 / self.steps_per_epoch
        if epoch_over:
            resumable = stopping or (not within and epochs == state.epoch)
        else:
            resumable = bool(within) and on_course and self.orderly and not stopping
        if resumable and self.call.is_due(finishing=stopping):
            self.call.identity["layout"] = _layout(self.trainer)
            self.call.save(self._state, finished=stopping)

    def _recorders(self) -> list[Any]:
        return [self.trainer.model, *self.trainer.callback_handler.callbacks]

    def _state(self) -> dict[str, Any]:
        trainer = self.trainer
        self._trained |= {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
        kept = self._trained | dict(trainer.model.named_buffers()).keys()
        return {
            "weights": {name: each.detach() for name, each in _tensors(trainer.model).items() if name in kept},
            **{name: part.state_dict() for name, part in _stateful(trainer).items()},
            "state": dataclasses.asdict(trainer.state),
            "totals": {name: vars(trainer)[name] for name in _TOTALS if name in vars(trainer)},
            "records": _trainers.records_of(self._recorders()),
        }


class Hooks:
    def __init__(self, probe: Probe, state_name: str) -> None:
        self._probe, self._state_name = probe, state_name
        self._sessions: dict[int, Session] = {}  # by the id of the Trainer, and of its callback handler

    def train(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(("resume_from_checkpoint", "trial"), args, strict=False)), **kwargs}
        if given.get("resume_from_checkpoint") or given.get("trial") is not None or not _is_simple(trainer):
            return original(trainer, *args, **kwargs)
        session, keys = Session(trainer, self._probe), (id(trainer), id(trainer.callback_handler))
        self._sessions |= dict.fromkeys(keys, session)
        try:
            if session.saved:
                session.call.resumed(f"step {session.saved['state']['global_step']} of {session.call.what}")
                # In the attempt's folder, so that a kill leaves nothing behind.
                with tempfile.TemporaryDirectory(dir=self._probe.folder, ignore_cleanup_errors=True) as folder:
                    Path(folder, self._state_name).write_text(session.state_file(), encoding="utf-8")
                    kwargs.pop("resume_from_checkpoint", None)
                    result = original(trainer, folder, *args[1:], **kwargs)
            else:
                result = original(trainer, *args, **kwargs)
        finally:
            for key in keys:
                self._sessions.pop(key, None)
        session.call.finish()
        return result

    def instead(self, put: Any, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._sessions.get(id(trainer))
        if not (session and session.saved):
            return original(trainer, *args, **kwargs)
        return put and put(session)

    def after(self, action: Any, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(owner, *args, **kwargs)
        if session := self._sessions.get(id(owner)):
            action(session)
        return result

    def count_steps(self, original: Callable[..., Any], trainer: Any, args: Any, loader: Any, *more: Any) -> Any:
        values = original(trainer, args, loader, *more)
        if session := self._sessions.get(id(trainer)):
            session.steps_per_epoch = values[1]
            session.orderly = _is_orderly(base(loader)) and not args.ignore_data_skip
            if session.finished:  # no epochs: it may have stopped early, or within one
                return (0, *values[1:])
        return values


def instrument(probe: Probe, module: Any) -> Callable[..., Any]:
    """Put on the hooks for resuming, and return the one on train()."""
    hooks, trainer, handler = Hooks(probe, module.TRAINER_STATE_NAME), module.Trainer, module.CallbackHandler
    for name, put in {
        "_load_from_checkpoint": Session.put_weights,
        "_load_optimizer_and_scheduler": Session.put_optimizer,
        "_load_rng_state": Session.put_random,
        "_load_scaler": None,
        "_load_callback_state": None,  # it would replace the user's callbacks with new ones
    }.items():
        probe.wrap(trainer, name, functools.partial(hooks.instead, put))
    probe.wrap(handler, "on_train_begin", functools.partial(hooks.after, Session.begun))
    probe.wrap(handler, "on_epoch_end", functools.partial(hooks.after, lambda each: setattr(each, "epoch_over", True)))
    probe.wrap(trainer, "_maybe_log_save_evaluate", functools.partial(hooks.after, Session.consider))
    probe.wrap(trainer, "set_initial_training_values", hooks.count_steps)
    probe.wrap(trainer, "train", hooks.train)  # last, so that a release that lacks one of the above never resumes
    return hooks.train


def _is_simple(trainer: Any) -> bool:
    """True for one process that holds the whole model, and a batch size that the Trainer does not search for."""
    sharded = getattr(trainer, "is_deepspeed_enabled", False) or getattr(trainer, "is_fsdp_enabled", False)
    return not (sharded or trainer.args.world_size > 1 or trainer.args.auto_find_batch_size)


def _is_orderly(loader: Any) -> bool:
    dataset = getattr(loader, "dataset", None)
    if signatures.is_a(dataset, "datasets.iterable_dataset", "IterableDataset"):
        return not loader.num_workers  # each worker makes whole batches, so their size decides the order
    return type(getattr(getattr(loader, "batch_sampler", None), "sampler", None)).__name__ in _ORDERLY


def _setup(trainer: Any) -> Any:
    source = getattr(getattr(trainer.model, "config", None), "_name_or_path", None)
    values = [str(getattr(trainer.args, name, None)) for name in _SETTINGS]
    return (
        signatures.of_model(trainer.model),
        source,
        values,
        signatures.of(trainer.train_dataset),
        torch.initial_seed(),
    )


def _layout(trainer: Any) -> Aspect:
    """What decides the samples of each step."""
    size, args = trainer._train_batch_size, trainer.args
    dropped = (
        (signatures.length(trainer.train_dataset) or 0) % written_size(trainer) if args.dataloader_drop_last else 0
    )
    return Aspect([size * args.gradient_accumulation_steps, dropped], list)


def _tensors(model: Any) -> dict[str, Any]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _stateful(trainer: Any) -> dict[str, Any]:
    parts = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
    return {name: part for name, part in parts.items() if part is not None}
