"""Lightning's Trainer as a sink: each loader is fitted as the Trainer asks for it."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from colabguard.frameworks import _trainers
from colabguard.frameworks import torch as pytorch
from colabguard.frameworks._trainers import Division, Written
from colabguard.frameworks.torch.watching import samplers
from colabguard.probe import Probe
from colabguard.records import Change, Fidelity, Knob, facts
from colabguard.resume import signatures
from colabguard.system.nested import Walker

_ACCUMULATION = "accumulate_grad_batches"


@dataclasses.dataclass
class _Call:
    """One fit(), validate(), test() or predict()."""

    trainer: Any
    name: str
    place: str
    training: dict[int, Knob] = dataclasses.field(default_factory=dict)  # by the id of a loader
    # A hook makes its loader from the size as written, so afterwards the Trainer must be as written too.
    passing: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    loaders: list[Any] = dataclasses.field(default_factory=list)


class Sizes:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._written = Written()
        self._calls: list[_Call] = []

    def run(self, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._calls.append(call := _Call(trainer, *_trainers.named(trainer, "trainer")))
        try:
            return original(trainer, *args, **kwargs)
        finally:
            self._calls.pop()
            for owner, name in call.passing:
                setattr(owner, name, self._written.get(owner, name))
            for loader in call.loaders:
                pytorch.resize(loader, self._size(loader))

    def request(self, original: Callable[..., Any], source: Any) -> Any:
        given = original(source)
        loaders = [each for each in _flattened(given) if samplers.of(each) is not None]
        if loaders and self._calls:
            call = self._calls[-1]
            name = f"{source.name}()" if source.is_module() else _trainers.named(given, source.name)[0]
            if source.name == "train_dataloader":
                self._fit_training(call, loaders, f"{name}.batch_size", source.is_module())
            else:
                self._fit_evaluation(call, loaders, name, source)
        return given

    def prepare(self, original: Callable[..., Any], connector: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """For several processes, Lightning builds the loader again from the arguments that it was written with."""
        rebuilt = original(connector, loader, *args, **kwargs)
        if rebuilt is not loader and self._calls and isinstance(loader, DataLoader) and samplers.of(loader) is not None:
            pytorch.resize(rebuilt, samplers.of(loader).batch_size, self._calls[-1].training.get(id(loader)))
        return rebuilt

    def _size(self, loader: Any) -> Any:
        return self._written.get(samplers.of(loader), "batch_size")

    def _resize(self, loader: Any, size: int, knob: Knob) -> bool:
        self._written.will_be(samplers.of(loader), "batch_size", size)
        return pytorch.resize(loader, size, knob)

    def _fit_training(self, call: _Call, loaders: list[Any], name: str, from_hook: bool) -> None:
        self._probe.remember(
            facts.TrainerAccumulates()
        )  # only now: batches that no DataLoader makes must be lowered at their source
        trainer, sizes = call.trainer, [self._size(each) for each in loaders]
        knob, ceiling = _trainers.batch_knob(self._probe, "train", max(sizes), name, call.place)
        division = divide(trainer, knob.value, self._written.get(trainer, _ACCUMULATION), ceiling, self._probe, sizes)
        call.training |= {id(each): knob for each in loaders}
        self._probe.using((knob,))
        fitted = [
            self._resize(each, max(size * division.size // max(sizes), 1), knob)
            for each, size in zip(loaders, sizes, strict=True)
        ]
        call.loaders += loaders if from_hook else []
        if not all(fitted):
            self._probe.note(f"{name} cannot be lowered: its sampler fixes its batches when it is built.")
            return
        in_force[id(trainer)] = {"batch": division.batch, "size": division.size, "effective": division.effective}
        if not division.lowers:
            return
        why = obstacle(trainer)
        verdict = (
            (Fidelity.CHANGED, f"each step sees fewer samples, since {why}") if why else _judge(division, call, loaders)
        )
        division.report(self._probe, knob, f"{call.name}.{_ACCUMULATION}", verdict)
        if not why:
            self._written.set(trainer, _ACCUMULATION, division.steps)
            call.passing += [(trainer, _ACCUMULATION)] * from_hook
        factor = division.batch / division.size
        self._scale(call, "limit_train_batches", factor, verdict, from_hook)
        # A short last batch makes fewer parts than the others, and Lightning refuses an interval beyond the epoch.
        epoch = max(map(samplers.length, loaders)) if trainer.check_val_every_n_epoch is not None else 0
        self._scale(call, "val_check_interval", factor, verdict, from_hook, most=epoch)

    def _fit_evaluation(self, call: _Call, loaders: list[Any], name: str, source: Any) -> None:
        for loader in loaders:
            if id(loader) in call.training:
                continue
            arrived = self._size(loader)
            knob, size = _trainers.batch_knob(self._probe, "eval", arrived, f"{name}.batch_size", call.place)
            if self._resize(loader, size, knob) and size < knob.value:
                if size < arrived:
                    self._probe.changed(dataclasses.replace(knob, value=arrived).lowered(size))
                call.loaders += [loader] * source.is_module()
                setting = f"limit_{source.name.removesuffix('_dataloader')}_batches"
                plain = knob.lowered(size)
                self._scale(call, setting, knob.value / size, (plain.fidelity, plain.reason), source.is_module())

    def _scale(
        self, call: _Call, setting: str, factor: float, verdict: tuple[Fidelity, str], passing: bool, most: int = 0
    ) -> None:
        """A setting that counts batches goes on meaning as many samples."""
        if type(old := self._written.get(call.trainer, setting)) is int and old > 0:
            new = round(old * factor)
            self._written.set(call.trainer, setting, new := min(new, most or new))
            self._probe.changed(Change(f"{call.name}.{setting}", call.place, old, new, *verdict))
            call.passing += [(call.trainer, setting)] * passing


in_force: dict[int, dict[str, int]] = {}  # by the id of a Trainer, for its checkpoints


def instrument(probe: Probe, package: Any) -> None:
    sizes = Sizes(probe)
    connectors = importlib.import_module(f"{package.__name__}.trainer.connectors.data_connector")
    probe.wrap(connectors._DataLoaderSource, "dataloader", sizes.request)
    probe.wrap(connectors._DataConnector, "_prepare_dataloader", sizes.prepare)
    probe.wrap(package.Trainer, "_run", sizes.run)
    probe.on_close(in_force.clear)


def divide(trainer: Any, batch: int, accumulation: int, ceiling: int, probe: Probe, sizes: list[int]) -> Division:
    if obstacle(trainer):
        return Division(batch, accumulation, min(ceiling, batch), accumulation)
    return Division.of(batch, accumulation, ceiling, probe.plan, sizes if len(sizes) > 1 else ())


def obstacle(trainer: Any) -> str | None:
    """Why we cannot raise the accumulation."""
    if not trainer.lightning_module.automatic_optimization:
        return "Lightning cannot accumulate under manual optimization"
    if any(type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks):
        return "a GradientAccumulationScheduler sets the accumulation"
    return "the strategy sets the accumulation" if trainer.strategy.handles_gradient_accumulation else None


def _judge(division: Division, call: _Call, loaders: list[Any]) -> tuple[Fidelity, str]:
    verdict = division.judge(call.trainer.lightning_module)
    samples = signatures.length(loaders[0].sampler) or 0
    limit = call.trainer.limit_train_batches
    if verdict[0] == Fidelity.CHANGED or (type(limit) is int and limit * division.batch <= samples):
        return verdict
    if loaders[0].drop_last and (more := samples % division.batch - samples % division.size) > 0:
        return division.kept(Fidelity.CHANGED, f"drop_last now keeps {more} more samples an epoch")
    short = limit != 1.0 or (samples % division.batch and not loaders[0].drop_last)
    if verdict[0] == Fidelity.EQUIVALENT and short:
        return division.kept(Fidelity.APPROXIMATE, "Lightning gives an epoch's short last step less weight")
    return verdict


def _flattened(given: Any) -> Iterator[Any]:
    for each in Walker(mappings=False).find(given):
        if issubclass(type(each), DataLoader):
            yield each
        elif hasattr(type(each), "flattened"):  # a CombinedLoader
            yield from _flattened(each.flattened)
