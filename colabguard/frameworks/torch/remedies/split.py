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
from fractions import Fraction
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from colabguard.frameworks.torch import batches, calls
from colabguard.frameworks.torch.batches import Unsplittable
from colabguard.frameworks.torch.calls import Handler, ModelCall, Rank, Seam
from colabguard.frameworks.torch.remedies import parts, split_check
from colabguard.frameworks.torch.remedies.split_check import Recipe
from colabguard.frameworks.torch.remedies.stopwatch import Stopwatch
from colabguard.probe import Probe
from colabguard.probe.trampoline import passes_on, trampoline
from colabguard.records import Change, Fidelity, Knob, facts
from colabguard.records.remedies import Split
from colabguard.sizing.need import NORMALISED_PART
from colabguard.system import places


@dataclass
class Way:
    """One way of calling a model: in one mode, with one kind of arguments."""

    calls: int = 0
    recipe: Recipe | None = None
    reading: dict[str, bool] = field(default_factory=dict)  # the fields of the Batch that the recipe is for
    refused: bool = False
    leak: str | None = None  # see SecondPass.leak


@dataclass
class Known:
    """What is known of one model, in training or in evaluation."""

    knob: Knob
    watch: Stopwatch
    ways: dict[Any, Way] = field(default_factory=dict)
    sizes: dict[Split, tuple[int, int]] = field(default_factory=dict)  # the batch and the part that the report gives
    split: bool = False  # with gradients, at least once


class Splitter(Handler):
    """A model with parts for training has them in every call. With parts for evaluation only, it trains as written."""

    rank = Rank.SPLITTING

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.models = WeakIdKeyDictionary()
        self.direct = contextlib.ExitStack()

    def handle(self, call: ModelCall) -> Any:
        model, outermost = call.model, _outermost(call)
        if is_compiled := calls.uncompiled(model) is not model:
            self.direct.close()
        remedy = self._remedy(outermost)
        # An inner model, whose rows may be tokens or views, gets the same share of them.
        share = Fraction(remedy.part, max(outermost.batch.size, 1)) if remedy else Fraction(1)
        if not remedy or call.batch.size <= max(int(share * call.batch.size), 1):
            return call.proceed()
        phases = self.models.setdefault(model, {})
        if remedy.phase not in phases:
            knob = call.knob(remedy.phase)
            phases[remedy.phase] = Known(knob, Stopwatch(self.probe, Split.timer(knob.name)))
        known = phases[remedy.phase]
        wanted = remedy.phase == "eval" or call.learns or _passes_gradients(call)
        if wanted and not call.outer:
            self.probe.limit(known.knob)
        # DistributedDataParallel expects one forward pass for each backward pass.
        if not isinstance(model, DistributedDataParallel):
            try:
                return self._split(call, known, remedy, share)
            except Unsplittable as reason:
                if str(reason) and wanted:
                    self._refuse(known, str(reason), remedy)
        return call.proceed() if is_compiled else call.descend(self)

    def _remedy(self, call: ModelCall) -> Split | None:
        model, batch = calls.identity(call.model), call.batch
        found = [each for each in self.probe.plan.of(Split) if each.serves(model) and batch.elements > each.above]
        training = [each for each in found if each.phase != "eval"]
        evaluation = [
            each
            for each in found
            if each.phase == "eval" and (call.phase == "eval" or (each.whole_set and batch.size >= each.samples))
        ]
        found = evaluation + training if torch.is_grad_enabled() else evaluation or training
        return min(found, key=lambda each: each.part, default=None)

    def _split(self, call: ModelCall, known: Known, remedy: Split, share: Fraction) -> Any:
        way = known.ways.setdefault(_signature(call), Way())
        if way.refused:
            raise Unsplittable

        def divide(size: int, equal: bool = False) -> list[range]:
            return parts.groups(size, max(int(share * size), 1), equal)

        try:
            recipe = _recipe(call, way, divide)
            batch = replace(call.batch, **way.reading)  # type: ignore[arg-type]
            groups = divide(batch.size, recipe.normalises)
            part = max(int(share * batch.size), *map(len, groups))
            known.sizes.setdefault(remedy, (batch.size if batch.across else known.knob.value, part))
            # Said first, so that an attempt that dies in here still shows what it tried.
            self._report(known, remedy, recipe, way.leak)
            running = parts.Parts(call, batch, recipe, known.watch)
            result = running.run(groups)
        except Unsplittable:
            way.refused = True
            raise
        way.leak = way.leak or running.leak
        self._report(known, remedy, replace(recipe, random=recipe.random or running.random), way.leak)
        known.split |= torch.is_grad_enabled()
        return result

    def _report(self, known: Known, remedy: Split, recipe: Recipe, leak: str | None) -> None:
        fidelity, reason = Fidelity.EQUIVALENT, "each step still sees the whole batch, computed in parts"
        if leak:
            fidelity, reason = Fidelity.CHANGED, f"{known.knob.name} {leak} for each part, and not once for the batch"
        elif recipe.normalises and known.sizes[remedy][1] < NORMALISED_PART:
            fidelity, reason = (
                Fidelity.CHANGED,
                "BatchNorm takes its statistics from parts too small to stand for the batch",
            )
        elif recipe.normalises:
            fidelity, reason = Fidelity.APPROXIMATE, "BatchNorm takes its statistics from each part of the batch"
        elif recipe.random:
            fidelity, reason = Fidelity.APPROXIMATE, "dropout or other noise is drawn for each part of the batch"
        elif remedy.phase == "eval" and not torch.is_grad_enabled():
            reason = "the same evaluation is computed in parts"
        self._changed(known, remedy, fidelity, reason)

    def _refuse(self, known: Known, reason: str, remedy: Split) -> None:
        self.probe.note(f"{known.knob.name} cannot be split: {reason}. It gets the whole batch.")
        if known.split and remedy in known.sizes:
            doubt = "a later check of the split failed, so the steps before it may differ"
            self._changed(known, remedy, Fidelity.APPROXIMATE, doubt)
        self.probe.remember(facts.Unsplittable(known.knob.model, remedy.phase, reason))

    def _changed(self, known: Known, remedy: Split, fidelity: Fidelity, reason: str) -> None:
        name, place, sizes = known.knob.name, known.knob.place, known.sizes[remedy]
        self.probe.changed(Change(name, place, *sizes, fidelity, reason, "split", timer=Split.timer(name)))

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
    if not all(each.models for each in probe.plan.of(Split)):  # a model that was measured is called as usual
        splitter.catch_direct_calls(seam)


def _outermost(call: ModelCall) -> ModelCall:
    return _outermost(call.outer) if call.outer else call


def _recipe(call: ModelCall, way: Way, divide: Callable[[int], list[range]]) -> Recipe:
    """Check at calls 1, 2, 4, 8 and so on, as training changes the model; for a model's own loss, at each."""
    way.calls += 1
    due = way.calls.bit_count() == 1
    thorough = due and way.calls.bit_length() % 3 == 1  # 1, 8, 64
    if way.recipe and not (due or way.recipe.reduces):
        return way.recipe
    model = calls.uncompiled(call.model)  # the check's few samples would each be compiled for
    batch = replace(call.batch, **way.reading)  # type: ignore[arg-type]
    batch, way.recipe = split_check.check(model, call.run if model is call.model else model, batch, divide, thorough)
    way.reading = {"shares_squares": batch.shares_squares, "across": batch.across}
    way.leak = way.leak or way.recipe.leak
    return way.recipe


def _passes_gradients(call: ModelCall) -> bool:
    inputs = batches.tensors((call.batch.args, call.batch.kwargs))
    return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)


def _signature(call: ModelCall) -> Any:
    batch = call.batch
    switches = tuple(leaf if isinstance(leaf, (bool, str)) else type(leaf) for leaf in batch.leaves)
    modes = tuple(each.training for each in call.model.modules())
    return torch.is_grad_enabled(), modes, tuple(batch.kwargs), tuple(batch.axes), switches
