"""Measure what a step needs, and where its memory goes.

The Measurer keeps one sample of each new call of a model. The calls whose graphs await one backward pass make a step.
To measure it, rehearsal.py runs those calls on a few copies of the samples, optimizers.py steps a small twin of the
optimizer, and the weights and gradients are added up.

The card's shortage is an exception, so the step is measured after it. A shortage of RAM ends in a kill, so the step is
measured before: in a fork, once its first pass looks like taking much of the limit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from colabguard.frameworks.torch import calls, second_pass
from colabguard.frameworks.torch.batches import Batch, Unsplittable, tensors
from colabguard.frameworks.torch.calls import Handler, ModelCall
from colabguard.frameworks.torch.freeing import free_graphs
from colabguard.frameworks.torch.remedies import heap, recompute, segments
from colabguard.frameworks.torch.watching import graphs, lengths, loader_passes, optimizers
from colabguard.frameworks.torch.watching.rehearsal import KeptCall, Rehearsal
from colabguard.probe import Probe
from colabguard.probe.tracebacks import cause_of
from colabguard.records import Cause, events
from colabguard.records.memory import Step
from colabguard.records.remedies import DropGraphs, Recompute
from colabguard.records.units import MB
from colabguard.sizing.need import Need
from colabguard.system import faults, places
from colabguard.system.nested import Walker
from colabguard.system.procfs import anonymous, number, read

_AT_RISK = 0.3  # of the RAM that is left
_COPIES = 4  # of a layer's output, with what the loss and the backward pass make of it
_MOST_CALLS = 8  # in one step
_MOST_FORKS = 4
_HEADS = 8  # of an attention layer, each with a score for every pair of positions
_FIRST_TOUCHES = 10 * MB  # what a first step leaves in RAM besides tensors: compiled kernels, caches, threads
_FOR_CONVOLUTIONS = 35 * MB  # more of the same, from oneDNN


# What fails in there costs a measurement, never the cell. A MemoryError is the watchdog's, in the kernel.
_optional = functools.partial(faults.tolerated, "measuring a step", but=MemoryError)
_VARIABLES = Walker(mappings=False, widest=10_000)


class Measurer(Handler):
    """Sees the first calls of each model, while the Observer keeps it awake."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._graphs = probe, graphs.Graphs(probe)
        self._calls: dict[Any, KeptCall | None] = {}
        self._before: dict[KeptCall, tuple[int, bool]] = {}  # what else was held, and whether the gradients stayed
        self._step: list[KeptCall] = []
        self._states: dict[int, int] = {}  # what each optimizer held then
        self._inside = self._cleared = self._watching = False
        self._forks, self._in_script = 0, probe.role != "cell"
        self._at_start = self._floor = anonymous()
        self._allowance = 0.0
        self._zeroing = calls.patch(probe, "zero_grad", self._zero_grad, torch.optim.Optimizer)
        self._zeroing.on()
        probe.on_shortage(self._after_shortage)

    def handle(self, call: ModelCall) -> Any:
        with _optional():
            self._begin(call)
        result = call.proceed()
        self._inside = self._watching = False
        with _optional():
            self._graphs.end(result, self._step[-1] if self._step else None)
        return result

    def notice(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Measure in a fork, if this layer's output may take the first pass beyond its allowance of RAM."""
        if not self._watching:
            return
        with _optional():
            bound = _output_bound(module, Batch(args, kwargs), self._step[-1].size)
            if anonymous() - self._floor + _COPIES * bound > self._allowance:
                self._watching, self._forks = False, self._forks + 1
                if self._forks <= _MOST_FORKS:
                    self._before_shortage()

    def _begin(self, call: ModelCall) -> None:
        self._step, self._watching = [], False
        model, caller = call.model, call.caller
        # After a direct model.forward(x) we see only the layers, one of which would mislead.
        is_layer = not caller or caller.f_code.co_name == "forward"
        key = id(model), self._graphs.begin(call, is_layer), torch.is_grad_enabled(), call.batch.size
        if is_new := key not in self._calls:
            self._calls[key] = None
            if not is_layer and self._is_alone(model):
                with contextlib.suppress(Unsplittable):
                    self._calls[key] = self._note(KeptCall(model, call.batch, caller), model)
        kept, self._inside = self._calls[key], True
        if kept is None:
            return
        earlier = [each for each in self._graphs.awaiting_backward() if each.size == kept.size]
        self._step, plan = [*earlier, kept][-_MOST_CALLS:], self._probe.plan
        has_hooks = any([plan.of(Recompute), plan.of(DropGraphs)])  # which a rehearsal would meet
        if is_new and kept.device == "cpu" and plan.ram_limit and not has_hooks:
            self._watching, self._floor = True, anonymous()
            learning = sum(each.nbytes for each in model.parameters() if each.requires_grad) * kept.grad_enabled
            self._allowance = _AT_RISK * (plan.ram_limit - (self._floor - self._at_start)) - 3 * learning
            self.notice(model, call.batch.args, call.batch.kwargs)

    def after_step(self) -> None:
        self._graphs.after_step()
        self._zeroing.off()

    def is_piling_up(self) -> bool:
        return bool(self._graphs.suspect)

    def _zero_grad(self, original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._cleared = all([*args, *kwargs.values()])  # set_to_none
        self._zeroing.off()
        optimizers.note(optimizer)
        return original(optimizer, *args, **kwargs)

    def _is_alone(self, model: Module) -> bool:
        """True if a second pass is safe. Other ranks would wait for one, and a CUDA graph would record it."""
        device = next(model.parameters()).device.type
        if self._probe.role == "worker" or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        return device == "cpu" or (device == "cuda" and not torch.cuda.is_current_stream_capturing())

    def _note(self, call: KeptCall, model: Module) -> KeptCall:
        gradients = _bytes((each.grad for each in model.parameters() if each.is_leaf), call.device)
        # Until it is known which optimizer is this model's, its state stays among the other things.
        held = torch.cuda.memory_allocated() if call.device == "cuda" else anonymous()
        self._before[call] = held - gradients - call.data, bool(gradients) or not self._cleared
        self._states = {id(each): optimizers.held([each], call.device) for each in optimizers.known()}
        return call

    def _before_shortage(self) -> None:
        added = self._added()
        room = self._probe.plan.ram_limit - added
        # Our own readings are of resident pages, of which only some are this attempt's.
        convolves = any(each.dim() > 2 for model in self._models() for each in model.parameters())
        shift = added - anonymous() + _FIRST_TOUCHES + convolves * _FOR_CONVOLUTIONS

        def measure() -> Step:
            heap.fix_threshold()
            return self._measure(shift, self._probe.plan.ram_limit)

        if room > 0 and (step := second_pass.in_a_fork("measuring a step", measure, int(0.8 * room))):
            self._probe.emit(events.Measured(step))

    def _added(self) -> int:
        """The RAM that this process counts for. A fork pays for the pages that it has written."""
        grown = anonymous() - self._at_start
        if os.getpid() == self._probe.plan.supervisor:
            return grown
        return max(grown, 1024 * (number(read("/proc/self/smaps_rollup"), b"Private_Dirty:") or 0))

    def _after_shortage(self, error: BaseException) -> None:
        if not torch.cuda.is_initialized() or cause_of(error) != Cause.GPU_OOM:
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not self._inside:
            self._adopt(frames)
        scopes = [frame.f_globals for frame in frames if places.is_users(frame.f_code.co_filename)]
        scopes += map(places.local_variables, frames)  # a cleared frame keeps its closure, and any graph in that
        del frames
        if not self._step or self._step[-1].device != "cuda":
            return
        models, needed = self._models(), (optimizers.known(), loader_passes.latest())
        traceback.clear_frames(error.__traceback__)  # which may have held the only references to those
        found = (each for scope in scopes for value in list(scope.values()) for each in _VARIABLES.find(value, 1))
        free_graphs(each for each in found if type(each) is torch.Tensor)  # no retry can use them
        del scopes, found
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        allowed = getattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)() * total
        capacity = int(min(free + torch.cuda.memory_reserved(), allowed))
        with _room_on_card(models, capacity):
            step = self._measure(0, capacity)
        del needed
        self._probe.emit(
            events.Measured(dataclasses.replace(step, capacity=capacity, can_expand=segments.can_expand()))
        )

    def _adopt(self, frames: list[FrameType]) -> None:
        """Take the call that failed from its frames, since the Measurer may have been resting."""
        for caller, frame in zip(frames, frames[1:], strict=False):
            scope = frame.f_locals if frame.f_code.co_name == "_wrapped_call_impl" else {}
            if isinstance(model := scope.get("self"), Module) and calls.is_model(model):
                call = KeptCall(model, Batch(scope["args"], scope["kwargs"]), caller)
                alike = (each for each in self._before if each.model() is model and each.modes == call.modes)
                if seen := next((each for each in alike if each.size == call.size), None):
                    call.grad_enabled, call.autocast = seen.grad_enabled, seen.autocast
                    self._before[call] = self._before[seen]
                if call.shape != (self._step[-1].shape if self._step else ()):
                    self._step = [call] if seen else []
                return

    def _models(self) -> list[Module]:
        return [model for call in self._step if (model := call.model()) is not None]

    def _measure(self, shift: int, capacity: int) -> Step:
        call, models = self._step[-1], self._models()
        device, (held, holds_gradients) = call.device, self._before[self._step[0]]
        parameters = list({id(each): each for model in models for each in model.parameters()}.values())
        learning = [each for each in parameters if each.requires_grad and call.grad_enabled]
        found = optimizers.find(learning)
        needs = optimizers.needs(found, device)
        weights = _bytes([*parameters, *(each for model in models for each in model.buffers())], device)
        step = Step(
            tuple(dict.fromkeys(type(each).__name__ for each in models)),
            device == "cuda",
            call.size,
            call.shape,
            bool(learning),
            weights=weights,
            full_precision=parameters[0].element_size() >= 4,
            gradients=_bytes(learning, device),
            holds_gradients=holds_gradients,
            optimizer=needs.name,
            state=needs.state,
            temporaries=needs.temporaries,
            lean_temporaries=needs.lean_temporaries,
            data=sum(each.data for each in self._step) // call.size,
            other=held + shift - weights - sum(self._states.get(id(each), 0) for each in found),
            in_script=self._in_script,
        )
        if step.other < 0:  # weights that the kernel holds, which cost a fork only once it changes them
            step = dataclasses.replace(step, weights=max(weights + step.other, step.gradients), other=0)
        with contextlib.suppress(torch.OutOfMemoryError):
            step = self._with_passes(step, capacity)
        return step

    def _with_passes(self, step: Step, capacity: int) -> Step:
        varying = lengths.of(loader_passes.latest())
        rehearsal = Rehearsal(self._step, varying)
        if not (plain := rehearsal.profile()) and varying:
            rehearsal, varying = Rehearsal(self._step, {}), {}
            plain = rehearsal.profile()
        if not plain:
            return step
        longer = (most for axis, (_, most) in varying.items() if axis < len(step.shape) and step.shape[axis] < most)
        step = dataclasses.replace(step, plain=plain, output=rehearsal.output, longest=max(longer, default=0))
        # The other ways take time to measure, and matter only if this one does not fit.
        if not step.learns or Need(step, capacity, step.other, accumulates=True).fits(step.samples):
            return step
        if self._graphs.suspect:
            step = dataclasses.replace(step, without_graph=rehearsal.profile(graph=False))
        if rehearsal.repeatable and any(map(recompute.is_possible, self._models())):
            step = dataclasses.replace(step, recomputed=rehearsal.profile(recomputing=True))
        return step


def _bytes(found: Any, device: str) -> int:
    dense = (each for each in found if each is not None and each.layout == torch.strided)
    return sum(each.nbytes for each in dense if each.device.type == device)


def _output_bound(layer: Module, batch: Batch, samples: int) -> int:
    """A rough bound on its output's bytes: a weight's longest side replaces the one that it shares with the input."""
    dense = (each for each in tensors((batch.args, batch.kwargs)) if each.layout == torch.strided)
    given = next((each for each in dense if type(each) is torch.Tensor), None)
    if given is None or given.is_nested:
        return 0
    growth = 1.0
    for weight in layer._parameters.values():
        if weight is not None and not torch.nn.parameter.is_lazy(weight) and weight.dim():
            shared = max((side for side in weight.shape if side in given.shape[1:]), default=1)
            growth = max(weight.shape) / max(shared, 1) if given.is_floating_point() else weight.shape[-1]
            break
    if given.dim() == 3 and not calls.is_basic_layer(layer):  # it may be attention
        length = given.shape[0] * given.shape[1] / samples  # either may come first
        growth = max(growth, _HEADS * length / max(given.shape[2], 1))
    return int(4 * given.numel() * max(growth, 1))


@contextlib.contextmanager
def _room_on_card(models: list[Module], capacity: int) -> Iterator[None]:
    """Keep gradients on the host meanwhile, if an optimizer's state has filled the card to the last byte."""
    parameters = [each for model in models for each in model.parameters() if each.is_leaf and each.is_cuda]
    wanted = capacity // 10 + 3 * max((each.nbytes for each in parameters if each.requires_grad), default=0)
    parked = []
    try:
        for gradient in (each.grad for each in parameters if each.grad is not None and not each.grad.is_sparse):
            if capacity - torch.cuda.memory_allocated() < wanted and (storage := gradient.untyped_storage()).nbytes():
                parked.append((storage, storage.cpu()))
                storage.resize_(0)
        yield
    finally:
        if parked:
            gc.collect()
        for storage, values in parked:
            storage.resize_(values.nbytes())
            storage.copy_(values)
