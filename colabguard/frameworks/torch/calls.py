"""Stepping into the calls of modules, and out again before a compiler sees us."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from colabguard.probe import Probe
from colabguard.probe.trampoline import trampoline
from colabguard.records import Knob, Origin, Phase
from colabguard.system import places


class Patch:
    """Like probe.wrap for a method of Module, but it can be taken off at any time and then costs nothing.

    PyTorch's global module hooks would not do: torch.compile warns of them, and they cannot replace a call.
    """

    resting = False  # all of them, while the calls are our own

    def __init__(self, probe: Probe, name: str, wrapper: Callable[..., Any], owner: type = Module) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_compiling() or not self.active or Patch.resting:
                return trampoline(original, *args, **kwargs)
            return wrapper(functools.partial(trampoline, original), *args, **kwargs)

        self.name, self.original, self.patched, self.active = name, original, patched, False
        self.owner = owner
        probe.on_close(self.off)

    def on(self) -> None:
        self.active = True
        if getattr(self.owner, self.name) is self.original:
            setattr(self.owner, self.name, self.patched)

    def off(self) -> None:
        self.active = False
        if getattr(self.owner, self.name) is self.patched:  # else another patch lies on ours, which now only passes on
            setattr(self.owner, self.name, self.original)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    before, Patch.resting = Patch.resting, True
    try:
        yield
    finally:
        Patch.resting = before


def caller() -> FrameType | None:
    """The frame that is calling a module."""
    frame: FrameType | None = sys._getframe(1)
    between = places.PACKAGE + os.sep, inspect.getfile(Module), contextlib.__file__  # which has our decorators' frames
    while frame and frame.f_code.co_filename.startswith(between):
        frame = frame.f_back
    return frame


def is_users_hook(hook: Any) -> bool:
    hook = getattr(hook, "hook", getattr(hook, "func", hook))
    code = getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)
    return bool(code and places.is_users(code.co_filename))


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


def is_compiled(module: Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def is_traced() -> bool:
    """Under torch.jit.trace or vmap sizes are not what they seem. In a backward pass a layer looks like a root."""
    native = torch._C
    return bool(
        native._get_tracing_state() or native._are_functorch_transforms_active() or native._current_graph_task_id() >= 0
    )


def is_model(module: Module) -> bool:
    """False for losses, metrics and transforms."""
    name = type(module).__name__
    return not name.endswith(("Loss", "Criterion")) and next(Module.parameters(module), None) is not None


def has_gradients(module: Module) -> bool:
    return any(parameter.requires_grad for parameter in Module.parameters(module))


def tensors(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors(item, depth - 1)


def batch_size(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The most common first dimension among the arguments, the earliest in a tie; 0 if they have none."""
    plain = (each for each in tensors((args, kwargs)) if not each.is_nested and each.dim())
    return next((size for size, _ in Counter(each.shape[0] for each in plain).most_common(1)), 0)


def phase(module: Module) -> Phase:
    return "train" if module.training and torch.is_grad_enabled() else "eval"


def knob(module: Module, size: int, phase: Phase) -> Knob:
    """It is placed at the model's forward() if that is the user's, else at the line that calls it."""
    while is_compiled(module):
        module = module._orig_mod
    code = getattr(inspect.unwrap(inspect.getattr_static(type(module), "forward")), "__code__", None)
    if code and places.is_users(code.co_filename) and not places.is_cell(code.co_filename):
        place = places.describe(code.co_filename, code.co_firstlineno)
    else:
        frame = places.users_frame()
        place = places.describe(frame.f_code.co_filename, frame.f_lineno) if frame else ""
    return Knob("split", phase, size, f"{type(module).__name__}.forward", place, Origin.SINK)
