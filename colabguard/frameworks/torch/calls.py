"""The one patch of a module's call, and the handlers that it serves.

Every call of a module comes to `Seam.route`. A call is a model's if the module has parameters, no other model's call
is around it, and no tracer or backward pass is making it. Such a call becomes a `ModelCall`, which goes through the
handlers in the order of their `Rank`. Each does its work around `call.proceed()`, which leads to the next
handler and at last to the module. Any other call is only shown to the handlers, and then made as it is.

The patch is in place only while a handler is awake, so a step that nobody watches costs nothing.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module, RNNBase
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from colabguard.frameworks.torch.batches import Batch
from colabguard.knobs import sinks
from colabguard.probe import Probe
from colabguard.probe.trampoline import Patch
from colabguard.records import Knob, Origin, Phase
from colabguard.system import places


class Rank(enum.IntEnum):
    """From the outermost handler to the innermost."""

    RESCUING, WATCHING, DROPPING, SPLITTING, RECOMPUTING = range(5)


class Handler:
    """Steps into the calls of models."""

    rank = Rank.WATCHING
    awake = True
    main_thread_only = False

    def handle(self, call: ModelCall) -> Any:
        """Return the model's result."""
        return call.proceed()

    def notice(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """See any other module just before its call: a layer, a loss or a transform."""


class _Thread(threading.local):
    resting = False  # the calls are our own, so every patch only passes them on
    inside: ModelCall | None = None  # the model's call that is running
    descending: Handler | None = None  # to this handler, the models inside that one count too


_thread = _Thread()
_identities = WeakIdKeyDictionary()


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One call of a model, on its way through the handlers."""

    model: Module
    batch: Batch
    outer: ModelCall | None  # the call from which a handler descended to this one
    _original: Callable[..., Any]
    _handlers: tuple[Handler, ...]  # those still to come

    def proceed(self) -> Any:
        """Make the call, through the remaining handlers."""
        if self._handlers:
            return self._handlers[0].handle(replace(self, _handlers=self._handlers[1:]))
        return self._original(self.model, *self.batch.args, **self.batch.kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Proceed with other arguments, as often as is needed."""
        return replace(self, batch=Batch(args, kwargs, self.model)).proceed()

    def descend(self, handler: Handler) -> Any:
        """Proceed, and give the handler the calls of the models inside this one."""
        with _this_thread(descending=handler):
            return self.proceed()

    @property
    def phase(self) -> Phase:
        return "train" if self.model.training and torch.is_grad_enabled() else "eval"

    @property
    def learns(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in Module.parameters(self.model))

    @property
    def caller(self) -> FrameType | None:
        """The frame that is making the call."""
        frame: FrameType | None = sys._getframe(1)
        between = places.PACKAGE + os.sep, inspect.getfile(Module)
        while frame and frame.f_code.co_filename.startswith(between):
            frame = frame.f_back
        return frame

    @property
    def is_layer(self) -> bool:
        """True inside a direct `model.forward(x)`, where only the layers' calls are seen."""
        return not (caller := self.caller) or caller.f_code.co_name == "forward"

    @property
    def site(self) -> int:
        """A number for where and in which mode the model is called, which is the same in every attempt."""
        lines = [(frame.f_code.co_name, frame.f_lineno) for frame in users_frames()]
        return zlib.crc32(repr((type(self.model).__name__, self.model.training, lines)).encode()) or 1

    def knob(self, phase: Phase) -> Knob:
        """Its size as a knob, placed at the model's forward() if a file of the user's has that, else at the call."""
        model = uncompiled(self.model)
        code = getattr(inspect.unwrap(inspect.getattr_static(type(model), "forward")), "__code__", None)
        if code and places.is_users(code.co_filename) and not places.is_cell(code.co_filename):
            place = places.describe(code.co_filename, code.co_firstlineno)
        else:
            place = sinks.here()
        name = f"{type(model).__name__}.forward"
        return Knob("split", phase, self.batch.size, name, place, Origin.SINK, model=identity(model))


class Seam:
    _current: Seam | None = None

    def __init__(self, probe: Probe) -> None:
        self._handlers: list[Handler] = []
        self._awake: tuple[Handler, ...] = ()
        self._running: set[ModelCall] = set()  # on any thread
        self._noticing = False  # a handler that is awake wants to see the layers
        self._patch = Patch(Module, "_call_impl", self.route, self._skips)
        probe.on_close(self._patch.off)
        probe.on_close(functools.partial(setattr, Seam, "_current", None))

    @staticmethod
    def of(probe: Probe) -> Seam:
        Seam._current = Seam._current or Seam(probe)
        return Seam._current

    def add(self, handler: Handler) -> None:
        self._handlers = sorted([*self._handlers, handler], key=lambda each: each.rank)
        self.wake(handler, handler.awake)

    def wake(self, handler: Handler, awake: bool) -> None:
        handler.awake = awake
        self._awake = tuple(each for each in self._handlers if each.awake)
        self._noticing = any(type(each).notice is not Handler.notice for each in self._awake)
        self._patch.on() if self._awake else self._patch.off()

    def again(self, call: ModelCall, after: Handler) -> ModelCall:
        """The call as that handler had it, for the handlers that are awake by now."""
        return replace(call, _handlers=tuple(each for each in self._awake if each.rank > after.rank))

    def route(self, original: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call `original(module, ...)`, through the handlers that want it."""
        if not (handlers := self._takers(module)):
            for handler in self._awake:
                handler.notice(module, args, kwargs)
            return original(module, *args, **kwargs)
        call = ModelCall(module, Batch(args, kwargs, module), _thread.inside, original, handlers)
        self._running.add(call)
        try:
            with _this_thread(inside=call, descending=None):
                return call.proceed()
        finally:
            self._running.remove(call)

    def _skips(self) -> bool:
        """Every layer's call pays for this, so it does little."""
        if is_compiling() or _thread.resting:
            return True
        return not self._noticing and _thread.inside is not None and _thread.descending is None

    def _takers(self, module: Module) -> tuple[Handler, ...]:
        if not is_outermost() or _is_traced() or not is_model(module):
            return ()
        if handler := _thread.descending:
            return () if is_basic_layer(module) or _is_checkpointed() else (handler,)
        if threading.current_thread() is threading.main_thread():
            return self._awake
        # While a model runs, the calls on other threads are its own: DataParallel's replicas, for one.
        return () if self._running else tuple(each for each in self._awake if not each.main_thread_only)


def patch(probe: Probe, name: str, wrapper: Callable[..., Any], owner: type = Module) -> Patch:
    """Like probe.wrap, but the caller turns it on and off, and neither a compiler nor a second pass meets it.

    PyTorch's global module hooks would not do: torch.compile warns of them, and they cannot replace a call.
    """
    made = Patch(owner, name, wrapper, skips=lambda: is_compiling() or _thread.resting)
    probe.on_close(made.off)
    return made


@contextlib.contextmanager
def _this_thread(**state: Any) -> Iterator[None]:
    before = {name: getattr(_thread, name) for name in state}
    vars(_thread).update(state)
    try:
        yield
    finally:
        vars(_thread).update(before)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Meanwhile, keep every patch and hook of ours from acting on this thread."""
    return _this_thread(resting=True)


def is_unwatched() -> bool:
    return _thread.resting


def is_outermost() -> bool:
    """True if a call made now could be a model's."""
    return not _thread.resting and (_thread.inside is None or _thread.descending is not None)


def is_model(module: Module) -> bool:
    """True if it has parameters, as most losses, metrics and transforms do not."""
    return next(Module.parameters(module), None) is not None


def is_basic_layer(module: Module) -> bool:
    """True for a library's module with none inside it, such as Linear: it makes little besides its result."""
    return not (module._modules or isinstance(module, RNNBase) or places.is_users_class(type(module)))


def identity(model: Module) -> str:
    """What a model is known by in every attempt: see Step.models."""
    if (model := uncompiled(model)) not in _identities:
        size = sum(each.numel() for each in Module.parameters(model) if not is_lazy(each))
        _identities[model] = f"{type(model).__name__}/{size}"
    return str(_identities[model])


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def _is_traced() -> bool:
    """True under jit.trace or vmap, where sizes mislead, and in a backward pass, where a layer looks like a model."""
    return bool(torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active() or is_in_backward())


def _is_checkpointed() -> bool:
    """True inside either kind of checkpoint. Its second pass meets no handler, so its first must not either."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    except RuntimeError:
        return True


def users_frames() -> Iterator[FrameType]:
    """The user's frames on the stack, from the innermost to that of the cell or script."""
    frame = places.users_frame()
    while frame:
        if places.is_users(frame.f_code.co_filename):
            yield frame
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back


def is_alone(probe: Probe, model: Module) -> bool:
    """True if a second pass is safe. Other ranks would wait for one, and a CUDA graph would record it."""
    device = next(Module.parameters(model)).device.type
    if probe.role == "worker" or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return device == "cpu" or (device == "cuda" and not torch.cuda.is_current_stream_capturing())


def is_users_hook(hook: Any) -> bool:
    hook = getattr(hook, "hook", getattr(hook, "func", hook))
    code = getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)
    return bool(code and places.is_users(code.co_filename))


def uncompiled(module: Module) -> Module:
    """The model that torch.compile was given, or the module itself if it is no such wrapper."""
    return uncompiled(module._orig_mod) if "_orig_mod" in vars(module).get("_modules", ()) else module


def before_compiling(probe: Probe, callback: Callable[[], None]) -> None:
    """Call back before torch.compile looks at any code, without importing it."""

    def compile_in_place(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    def started(*_: Any) -> None:
        callback()

    def register(dynamo: ModuleType) -> None:
        def remove() -> None:
            with contextlib.suppress(ValueError):  # torch.compiler.reset() forgets callbacks
                dynamo.callback_handler.remove_start_callback(started)

        dynamo.callback_handler.register_start_callback(started)
        probe.on_close(remove)

    probe.wrap(Module, "compile", compile_in_place)
    probe.when_imported("torch._dynamo", register)


def never_compile(dynamo: ModuleType, *functions: Callable[..., Any]) -> None:
    """Keep torch.compile out of these and, where this PyTorch can, of all that they call."""
    frames = dynamo.eval_frame
    for function in functions:
        if hasattr(frames, "FrameExecStrategy"):
            skip = frames.FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(function.__code__)
