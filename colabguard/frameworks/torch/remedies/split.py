"""Run a model's forward pass in parts, so that the loop around it still sees the whole batch.

For each way of calling a model, split_check.py finds out on a few samples whether the parts give the whole, and how
their results join. parts.py then runs the real call. A model that the check refuses gets the whole batch, and the
models inside it are tried in its place.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from colabguard.frameworks.torch import batches, calls
from colabguard.frameworks.torch.batches import Unsplittable
from colabguard.frameworks.torch.calls import Handler, ModelCall, Seam
from colabguard.frameworks.torch.remedies import parts
from colabguard.frameworks.torch.remedies.split_check import Recipe, SplitCheck
from colabguard.frameworks.torch.remedies.stopwatch import Stopwatch
from colabguard.probe import Probe
from colabguard.probe.trampoline import passes_on, trampoline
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
    leak: str | None = None  # see SecondPass.leak


@dataclass
class Known:
    """What is known of one model."""

    knob: Knob
    watch: Stopwatch
    ways: dict[Any, Way] = field(default_factory=dict)
    split: bool = False  # with gradients, at least once


class Splitter(Handler):
    """With parts for training, every call is split. With parts for evaluation only, training runs as written."""

    def __init__(self, probe: Probe) -> None:
        splits = probe.plan.of(Split)
        self.probe, self.part = probe, min(each.part for each in splits)
        self.phase: Phase = "train" if any(each.phase == "train" for each in splits) else "eval"
        self.sets = {each.samples for each in splits if each.phase == "eval"}
        self.models = WeakIdKeyDictionary()
        self.direct = contextlib.ExitStack()

    def handle(self, call: ModelCall) -> Any:
        model, size, part = call.model, call.batch.size, self._part(call)
        if is_compiled := calls.uncompiled(model) is not model:
            self.direct.close()
        trains_whole = self.phase == "eval" and call.phase == "train" and not call.outer and size not in self.sets
        if size <= part or trains_whole:
            return call.proceed()
        if model not in self.models:
            knob = call.knob(self.phase)
            self.models[model] = Known(knob, Stopwatch(self.probe, Split.timer(knob.name)))
        known = self.models[model]
        wanted = self.phase == "eval" or call.learns or _passes_gradients(call)
        if wanted and not call.outer:
            self.probe.limit(known.knob)
        # DistributedDataParallel expects one forward pass for each backward pass.
        if not isinstance(model, DistributedDataParallel):
            try:
                return self._split(call, known, part)
            except Unsplittable as reason:
                if str(reason) and wanted:
                    self._refuse(known, str(reason), part)
        return call.proceed() if is_compiled else call.descend(self)

    def _part(self, call: ModelCall) -> int:
        """The most samples at once. An inner model, whose rows may be tokens or views, gets the same share."""
        return max(self._part(call.outer) * call.batch.size // call.outer.batch.size, 1) if call.outer else self.part

    def _split(self, call: ModelCall, known: Known, part: int) -> Any:
        way = known.ways.setdefault(_signature(call), Way())
        if way.refused:
            raise Unsplittable
        try:
            recipe = _recipe(call, way, part)
            groups = parts.groups(call.batch.size, part, 2 if recipe.normalises else 1)
            part = max(part, *map(len, groups))
            # Said first, so that an attempt that dies in here still shows what it tried.
            self._report(known, part, recipe, way.leak)
            running = parts.Parts(call, replace(call.batch, shares_squares=way.shares_squares), recipe, known.watch)
            result = running.run(groups)
        except Unsplittable:
            way.refused = True
            raise
        way.leak = way.leak or running.leak
        self._report(known, part, replace(recipe, random=recipe.random or running.random), way.leak)
        known.split |= torch.is_grad_enabled()
        return result

    def _report(self, known: Known, part: int, recipe: Recipe, leak: str | None) -> None:
        fidelity, reason = Fidelity.EQUIVALENT, "each step still sees the whole batch, computed in parts"
        if leak:
            fidelity, reason = Fidelity.CHANGED, f"{known.knob.name} {leak} for each part, and not once for the batch"
        elif recipe.normalises:
            fidelity, reason = Fidelity.APPROXIMATE, "BatchNorm takes its statistics from each part of the batch"
        elif recipe.random:
            fidelity, reason = Fidelity.APPROXIMATE, "dropout or other noise is drawn for each part of the batch"
        elif self.phase == "eval":
            reason = "only evaluation is computed in parts"
        self._changed(known.knob, part, fidelity, reason)

    def _refuse(self, known: Known, reason: str, part: int) -> None:
        self.probe.note(f"{known.knob.name} cannot be split: {reason}. It gets the whole batch.")
        if known.split:
            doubt = "a later check of the split failed, so the steps before it may differ"
            self._changed(known.knob, part, Fidelity.APPROXIMATE, doubt)
        if known.split or not any(other.split for other in self.models.values()):
            self.probe.remember(facts.Unsplittable())

    def _changed(self, knob: Knob, part: int, fidelity: Fidelity, reason: str) -> None:
        timer = Split.timer(knob.name)
        self.probe.changed(Change(knob.name, knob.place, knob.value, part, fidelity, reason, "split", timer=timer))

    def catch_direct_calls(self, seam: Seam) -> None:
        """Send `model.forward(x)` through the seam too. The user's classes are not ours to patch: they get pickled."""
        look_up = object.__getattribute__

        @passes_on
        def attribute(module: Module, name: str) -> Any:
            if name == "forward" and calls.is_outermost() and places.is_users(sys._getframe(1).f_code.co_filename):
                return DirectForward(seam, module, look_up(module, name))
            return look_up(module, name)

        Module.__getattribute__ = attribute
        self.direct.callback(delattr, Module, "__getattribute__")
        self.probe.on_close(self.direct.close)
        calls.before_compiling(self.probe, self.direct.close)


class DirectForward:
    """Stands in for a bound forward(). If the user keeps it, it is copied and pickled as that method."""

    def __init__(self, seam: Seam, module: Module, forward: Callable[..., Any]) -> None:
        self._seam, self._module, self.__wrapped__ = seam, module, forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "__getattribute__" not in vars(Module):
            return trampoline(self.__wrapped__, *args, **kwargs)
        return self._seam.route(self._forward, self._module, *args, **kwargs)

    def _forward(self, _: Module, /, *args: Any, **kwargs: Any) -> Any:
        return trampoline(self.__wrapped__, *args, **kwargs)

    @passes_on
    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def instrument(probe: Probe) -> None:
    seam, splitter = Seam.of(probe), Splitter(probe)
    seam.add(splitter)
    splitter.catch_direct_calls(seam)


def _recipe(call: ModelCall, way: Way, part: int) -> Recipe:
    """Check at calls 1, 2, 4, 8 and so on, as training changes the model; for a model's own loss, at each."""
    way.calls += 1
    due = way.calls.bit_count() == 1
    thorough = due and way.calls.bit_length() % 3 == 1  # 1, 8, 64
    if way.recipe and not (due or way.recipe.reduces):
        return way.recipe
    model = calls.uncompiled(call.model)  # the check's few samples would each be compiled for
    forward, shared = call.run if model is call.model else model, replace(call.batch, shares_squares=True)
    for reading in [call.batch, shared] if shared.sliced != call.batch.sliced else [call.batch]:
        try:
            way.recipe = SplitCheck(model, forward, reading, parts.groups(reading.size, part)).run(thorough)
        except Unsplittable as error:
            reason = str(error)
        else:
            way.shares_squares, way.leak = reading is shared, way.leak or way.recipe.leak
            return way.recipe
    raise Unsplittable(reason)


def _passes_gradients(call: ModelCall) -> bool:
    inputs = batches.tensors((call.batch.args, call.batch.kwargs))
    return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)


def _signature(call: ModelCall) -> Any:
    batch = call.batch
    switches = tuple(leaf if isinstance(leaf, (bool, str)) else type(leaf) for leaf in batch.leaves)
    modes = tuple(each.training for each in call.model.modules())
    return torch.is_grad_enabled(), modes, tuple(batch.kwargs), tuple(batch.sliced), switches
