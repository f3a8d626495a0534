"""Lightning goes on from its own kind of checkpoint, taken at an epoch's end: within one it would repeat samples."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colabguard.frameworks import _trainers
from colabguard.frameworks.lightning import sizes
from colabguard.probe import Probe
from colabguard.records import Knob, Origin
from colabguard.resume import loop_inputs, released, signatures
from colabguard.resume.aspects import Aspect
from colabguard.resume.calls import Call, State
from colabguard.state import settings
from colabguard.system import places

_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}  # they run the loop on trial and wind it back


class Session:
    """One call of fit()."""

    def __init__(self, trainer: Any, model: Any, probe: Probe) -> None:
        self._trainer, self._model, self._probe = trainer, model, probe
        what = f"{_trainers.named(trainer, 'trainer')[0]}.fit()"
        limits = trainer.max_epochs, trainer.max_steps, trainer.current_epoch
        setup = Aspect((signatures.of_model(model), signatures.of(dict(model.hparams)), limits))
        self.call = Call(probe, what, {"setup": setup}, _trainers.bytes_to_save(model))
        self._saved: State = {}
        if found := self.call.found:  # now, before they make new folders
            for logger, version in zip(trainer.loggers, found.meta["versions"], strict=False):
                if version is not None and getattr(logger, "_version", "") is None:
                    logger._version = version

    def load(self) -> None:
        """Load the checkpoint, where Lightning would read ckpt_path. The data is set up by now."""
        trainer = self._trainer
        source = trainer.fit_loop._data_source.instance
        self.call.identity["data"] = _data(source, self._model)
        self._saved = self.call.load(self._misfit) or {}
        if not self._saved:
            return
        checkpoint = self._saved.pop("checkpoint")
        for callback in trainer.checkpoint_callbacks:  # in another folder it would forget its best models
            if "dirpath" in (state := checkpoint["callbacks"].get(callback.state_key, {})):
                state["dirpath"] = callback.dirpath
        for logger, text in zip(trainer.loggers, self._saved["tables"], strict=False):
            _put_table(logger, text)
        trainer._checkpoint_connector._loaded_checkpoint = checkpoint
        self.call.resumed(f"the end of epoch {checkpoint['epoch']} of {self.call.what}")

    def restored(self) -> None:
        """Have the loop go on as if unbroken. The epoch was over, so it needs none of the repairs for a cut one."""
        if self._saved:
            _unbroken(self._trainer.fit_loop)

    def enter_loop(self) -> None:
        """Put back metrics and records. This follows the sanity check, whose traces the records hold already."""
        if self._saved:
            self._trainer.should_stop = self._saved["stop"]
            self._trainer._logger_connector._callback_metrics.update(self._saved["metrics"])
            self._put_records()

    def begin_epoch(self) -> None:
        """Put back the records again, and the generators: starting the loop ran hooks and drew a loader's seeds."""
        if self._saved:
            self._put_records()
            for generator, state in zip(self._generators(), self._saved["generators"], strict=False):
                generator.set_state(state)
            if size := sizes.in_force.get(id(self._trainer), {}).get("size"):
                total = self._trainer.fit_loop.epoch_loop.batch_progress.total
                old = self._saved["sizes"].get("size", 0)
                vars(total).update({name: count * old // size for name, count in vars(total).items()})
            self._saved = {}

    def end_epoch(self) -> None:
        trainer = self._trainer
        steps_over = 0 <= trainer.max_steps <= trainer.global_step
        finishing = trainer.should_stop or steps_over or trainer.current_epoch == trainer.max_epochs
        if self.call.is_due(finishing=finishing):
            versions = [
                version if type(version := vars(each).get("_version")) is int else None for each in trainer.loggers
            ]
            by_step = any(each.interval == "step" for each in trainer.lr_scheduler_configs)
            self.call.save(self._state, sizes=sizes.in_force.get(id(trainer), {}), versions=versions, by_step=by_step)

    def _misfit(self, saved: State) -> str | None:
        if then := saved["sizes"]:
            ceiling = self._probe.plan.limit(Knob("batch", "train", then["batch"], "", "", Origin.SINK))
            now = sizes.divide(self._trainer, then["batch"], 1, ceiling, self._probe, [])
            before = sizes.divide(self._trainer, then["batch"], 1, then["size"], self._probe, [])
            by_step = self._trainer.max_steps >= 0 or saved["by_step"]
            if now.effective != before.effective and by_step:
                return "its schedule counts steps, and a step holds other samples at the new batch size"
        return None

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "checkpoint": trainer._checkpoint_connector.dump_checkpoint(False),
            "stop": trainer.should_stop,
            "metrics": dict(trainer.callback_metrics),
            "tables": [_table(logger) for logger in trainer.loggers],
            "records": _trainers.records_of([self._model, *trainer.callbacks]),
            "generators": [generator.get_state() for generator in self._generators()],
        }

    def _put_records(self) -> None:
        _trainers.put_records([self._model, *self._trainer.callbacks], self._saved["records"])
        settings.write(self._saved["random"])

    def _generators(self) -> list[Any]:
        loaders = getattr(self._trainer.fit_loop._combined_loader, "flattened", ())
        owners: Any = (each for loader in loaders for each in (loader, getattr(loader, "sampler", None)))
        return [owner.generator for owner in owners if hasattr(getattr(owner, "generator", None), "get_state")]


class Hooks:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._sessions: dict[int, Session] = {}

    def run(self, original: Callable[..., Any], trainer: Any, model: Any, ckpt_path: Any = None, **more: Any) -> Any:
        tuning = any(base.__name__ in _TUNERS for each in trainer.callbacks for base in type(each).__mro__)
        if trainer.state.fn != "fit" or ckpt_path or tuning or trainer.world_size > 1 or trainer.fast_dev_run:
            return original(trainer, model, ckpt_path, **more)
        session = self._sessions[id(trainer)] = Session(trainer, model, self._probe)
        try:
            result = original(trainer, model, ckpt_path, **more)
        finally:
            self._sessions.pop(id(trainer), None)
        session.call.finish()
        return result

    def around(
        self, before: Any, after: Any, original: Callable[..., Any], part: Any, *args: Any, **kwargs: Any
    ) -> Any:
        session = self._sessions.get(id(part.trainer)) if part.trainer.state.fn == "fit" else None
        if session and before:
            before(session)
        result = original(part, *args, **kwargs)
        if session and after:
            after(session)
        return result


def instrument(probe: Probe, package: Any) -> None:
    hooks = Hooks(probe)
    loop = importlib.import_module(f"{package.__name__}.loops.fit_loop")._FitLoop
    connector = importlib.import_module(f"{package.__name__}.trainer.connectors.checkpoint_connector")
    for owner, name, before, after in (
        (connector._CheckpointConnector, "resume_start", None, Session.load),
        (connector._CheckpointConnector, "restore_training_state", None, Session.restored),
        (loop, "run", Session.enter_loop, None),
        (loop, "on_advance_start", Session.begin_epoch, None),
        (loop, "on_advance_end", None, Session.end_epoch),
    ):
        probe.wrap(owner, name, functools.partial(hooks.around, before, after))
    probe.wrap(package.Trainer, "_run", hooks.run)  # last, so that a release that lacks one of the above never resumes


def _data(source: Any, model: Any) -> Aspect:
    """The aspect of the training data. `source` is the loaders, or the module or data module that will make them."""
    held = [each for each in vars(model).values() if signatures.is_a(each, "torch.utils.data", "Dataset")]
    data = held if source is model else source
    read = {}
    make: Any = getattr(type(source), "train_dataloader", None)
    if hasattr(make := inspect.unwrap(make), "__code__") and places.is_users(make.__code__.co_filename):
        own = {name: value for name in make.__code__.co_names if loop_inputs.is_input(value := vars(source).get(name))}
        read = loop_inputs.global_inputs(make.__code__, make.__globals__) | own
    return Aspect((data, read), lambda _: released.of_data(data))


def _unbroken(loop: Any) -> None:
    vars(loop).update(_restarting=False, _loaded_from_state_dict=False, _resuming_from_checkpoint=False)
    for inner in list(vars(loop).values()):
        if hasattr(inner, "_restarting"):
            _unbroken(inner)


def _table(logger: Any) -> str | None:
    """The text of a CSVLogger's file, since that logger deletes the rows that it finds in its folder."""
    if type(logger).__name__ == "CSVLogger":
        with contextlib.suppress(OSError):
            logger.experiment.save()
            return Path(logger.experiment.metrics_file_path).read_bytes().decode()
    return None


def _put_table(logger: Any, text: str | None) -> None:
    if text and type(logger).__name__ == "CSVLogger":
        with contextlib.suppress(OSError):
            Path(logger.experiment.metrics_file_path).write_bytes(text.encode())
            logger.experiment.metrics_keys = text.splitlines()[0].split(",")
