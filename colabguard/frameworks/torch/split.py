"""--keep-batch: a root model's forward pass runs in parts, and the loop around it sees the whole batch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from colabguard.frameworks.torch import calls, parts
from colabguard.frameworks.torch.split_check import Recipe, SplitCheck
from colabguard.frameworks.torch.stopwatch import Stopwatch
from colabguard.frameworks.torch.trees import Batch, Unsplittable
from colabguard.probe import Probe
from colabguard.probe.trampoline import trampoline
from colabguard.records import Change, Fidelity, Knob, Phase, facts
from colabguard.records.remedies import Split
from colabguard.system import places


@dataclass
class Way:
    """One way of calling a model: in one mode, with one kind of arguments."""

    calls: int = 0
    recipe: Recipe | None = None
    shares_squares: bool = False
    refused: bool = False


@dataclass
class Model:
    knob: Knob
    watch: Stopwatch
    ways: dict[Any, Way] = field(default_factory=dict)
    split: bool = False  # with gradients, at least once


class Splitter:
    """With parts for training, every call is split. With parts for evaluation only, training runs as written."""

    def __init__(self, probe: Probe, part: int, phase: Phase) -> None:
        self.probe, self.part, self.phase = probe, part, phase
        self.sets = {each.samples for each in probe.plan.of(Split) if each.phase == "eval"}
        self.depth = 0  # above 0 inside a root model
        self.models = WeakIdKeyDictionary()
        self.direct = contextlib.ExitStack()

    def call(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if calls.is_compiled(module):
            self.direct.close()
        # DistributedDataParallel expects one forward pass for each backward pass, so the model in it is the root.
        if self.depth or calls.is_traced() or isinstance(module, DistributedDataParallel) or not calls.is_model(module):
            return original(module, *args, **kwargs)
        forward = functools.partial(self._inside, original, module)
        size = calls.batch_size(args, kwargs)
        if size <= self.part:
            return forward(*args, **kwargs)
        if self.phase == "eval" and calls.phase(module) == "train" and size not in self.sets:
            return forward(*args, **kwargs)
        if module not in self.models:
            knob = calls.knob(module, size, self.phase)
            self.models[module] = Model(knob, Stopwatch(self.probe, knob.name))
        wanted = self.phase == "eval" or _learns(module, args, kwargs)
        if wanted:
            self.probe.limit(self.models[module].knob)
        try:
            return self._split(module, forward, Batch.of(args, kwargs, size))
        except Unsplittable as reason:
            if str(reason) and wanted:
                self._refuse(self.models[module], str(reason))
        return forward(*args, **kwargs)

    def _inside(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.depth += 1
        try:
            return original(*args, **kwargs)
        finally:
            self.depth -= 1

    def _split(self, module: Module, forward: Callable[..., Any], batch: Batch) -> Any:
        __tracebackhide__ = True
        model: Model = self.models[module]
        way = model.ways.setdefault(_signature(module, batch), Way())
        if way.refused:
            raise Unsplittable
        try:
            recipe = self._recipe(module, forward, batch, way)
            groups = parts.groups(batch.size, self.part, 2 if recipe.normalises else 1)
            reading = batch.sharing_squares() if way.shares_squares else batch
            call = parts.Parts(module, forward, reading, recipe, model.watch)
            # Said first, so that an attempt that dies in here still shows what it tried.
            self._report(model, groups, recipe.normalises, recipe.random)
            result = call.run(groups)
        except Unsplittable:
            way.refused = True
            raise
        self._report(model, groups, recipe.normalises, call.random or recipe.random)
        model.split |= torch.is_grad_enabled()
        return result

    def _recipe(self, module: Module, forward: Callable[..., Any], batch: Batch, way: Way) -> Recipe:
        """A check at calls 1, 2, 4, 8 and so on, as training changes the model; for a model's own loss, at each."""
        way.calls += 1
        due = way.calls.bit_count() == 1
        thorough = due and way.calls.bit_length() % 3 == 1  # 1, 8, 64
        if way.recipe and not (due or way.recipe.reduces):
            return way.recipe
        if calls.is_compiled(module):  # the check's few samples would each be compiled for
            module = module._orig_mod
            forward = functools.partial(self._inside, module)
        readings = [batch, shared] if (shared := batch.sharing_squares()).sliced != batch.sliced else [batch]
        for reading in readings:
            try:
                way.recipe = SplitCheck(module, forward, reading, parts.groups(batch.size, self.part)).run(thorough)
                way.shares_squares = reading is shared
                return way.recipe
            except Unsplittable as error:
                reason = str(error)
            except Exception as error:
                if parts.is_memory(error):
                    raise
                first_line = str(error).partition("\n")[0][:200]
                reason = f"it fails on a part of the batch ({type(error).__name__}: {first_line})"
        raise Unsplittable(reason)

    def _report(self, model: Model, groups: list[range], normalises: bool, random: bool) -> None:
        fidelity, reason = Fidelity.EQUIVALENT, "each step still sees the whole batch, computed in parts"
        if self.phase == "eval":
            reason = "only evaluation is computed in parts"
        if normalises:
            fidelity, reason = Fidelity.APPROXIMATE, "BatchNorm takes its statistics from each part of the batch"
        elif random:
            fidelity, reason = Fidelity.APPROXIMATE, "dropout or other noise is drawn for each part of the batch"
        knob, part = model.knob, max(self.part, *map(len, groups))
        self.probe.changed(Change(knob.name, knob.place, knob.value, part, fidelity, reason, "split"))

    def _refuse(self, model: Model, reason: str) -> None:
        name = model.knob.name
        self.probe.note(f"{name} cannot be split: {reason}. It gets the whole batch.")
        if model.split:
            doubt = "a later check of the split failed, so the steps before it may differ"
            self.probe.changed(
                Change(name, model.knob.place, model.knob.value, self.part, Fidelity.APPROXIMATE, doubt, "split")
            )
        if model.split or not any(other.split for other in self.models.values()):
            self.probe.remember(facts.Unsplittable())

    def catch_direct_calls(self) -> None:
        """`model.forward(x)` passes no hook, and the user's classes are not ours to patch: they get pickled."""
        look_up = object.__getattribute__

        def attribute(module: Module, name: str) -> Any:
            if name == "forward" and not self.depth and places.is_users(sys._getframe(1).f_code.co_filename):
                return DirectForward(self, module, look_up(module, name))
            return look_up(module, name)

        Module.__getattribute__ = attribute
        self.direct.callback(delattr, Module, "__getattribute__")
        self.probe.on_close(self.direct.close)
        calls.before_compiling(self.probe, self.direct.close)


class DirectForward:
    """Stands in for a bound forward(). If the user keeps it, it is copied and pickled as that method."""

    def __init__(self, splitter: Splitter, module: Module, forward: Callable[..., Any]) -> None:
        self._splitter, self._module, self.__wrapped__ = splitter, module, forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if "__getattribute__" not in vars(Module):
            return self.__wrapped__(*args, **kwargs)
        return self._splitter.call(self._forward, self._module, *args, **kwargs)

    def _forward(self, _: Module, /, *args: Any, **kwargs: Any) -> Any:
        return trampoline(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def instrument(probe: Probe) -> None:
    splits = probe.plan.of(Split)
    trains = any(each.phase == "train" for each in splits)
    splitter = Splitter(probe, min(each.part for each in splits), "train" if trains else "eval")
    calls.Patch(probe, "_call_impl", splitter.call).on()
    splitter.catch_direct_calls()


def _learns(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    inputs = calls.tensors((args, kwargs))
    return torch.is_grad_enabled() and (calls.has_gradients(module) or any(each.requires_grad for each in inputs))


def _signature(module: Module, batch: Batch) -> Any:
    switches = tuple(leaf if isinstance(leaf, (bool, str)) else type(leaf) for leaf in batch.leaves)
    modes = tuple(each.training for each in module.modules())
    return torch.is_grad_enabled(), modes, tuple(batch.arguments[1]), tuple(batch.sliced), switches
