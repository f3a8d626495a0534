"""Would the code on the stack catch an exception? Code that catches a shortage deals with it, and is left to."""

from __future__ import annotations

import ast
import builtins
import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from colabguard.system import places

_RUNNER = os.path.join(places.PACKAGE, "child", "cell.py")  # above it lie only our frames and the kernel's


def callers() -> list[FrameType]:
    """The frames that are not ours, from that of the cell or script to the innermost."""
    frames, frame = [], sys._getframe(1).f_back
    while frame and frame.f_code.co_filename != _RUNNER:
        if not frame.f_code.co_filename.startswith(places.PACKAGE + os.sep):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_caught(kind: type[BaseException], frames: list[FrameType]) -> bool:
    """True if a `try` or a `suppress` around one of these frames' lines may keep it from being raised."""
    return any(_matches(kind, caught, frame) for frame in frames for caught in _catchers(frame))


def _catchers(frame: FrameType) -> Iterator[ast.expr | None]:
    """What is caught at the frame's line. None stands for everything."""
    code, line = frame.f_code, frame.f_lineno
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, frame.f_globals)))
    except SyntaxError:
        yield None
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Try | ast.With) or node.lineno < code.co_firstlineno:
            continue
        if not node.body[0].lineno <= line <= (node.body[-1].end_lineno or line):
            continue
        if isinstance(node, ast.Try):
            yield from (each.type for each in node.handlers if not _always_raises(each))
            continue
        for made in (each.context_expr for each in node.items):
            if isinstance(made, ast.Call) and ast.unparse(made.func).rpartition(".")[2] == "suppress":
                yield from made.args


def _always_raises(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    leaves = any(isinstance(each, ast.Return | ast.Continue | ast.Break) for each in ast.walk(handler))
    return isinstance(last, ast.Raise) and not leaves and (not last.exc or ast.unparse(last.exc) == handler.name)


def _matches(kind: type[BaseException], caught: ast.expr | None, frame: FrameType) -> bool:
    if isinstance(caught, ast.Tuple):
        return any(_matches(kind, each, frame) for each in caught.elts)
    first, *rest = ast.unparse(caught).split(".") if caught else ["BaseException"]
    value: Any = {**vars(builtins), **frame.f_globals, **places.local_variables(frame)}.get(first)
    for name in rest:
        value = getattr(value, name, None)
    return not isinstance(value, type | tuple) or issubclass(kind, value)
