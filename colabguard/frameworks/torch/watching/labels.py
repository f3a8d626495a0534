"""What the user's code calls the loader that it is building just now."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
from dataclasses import dataclass
from types import CodeType

from colabguard.records import Phase
from colabguard.sizing.names import phase_of, words
from colabguard.system import places

_MAGIC = re.compile(r"^([ \t]*)(?:\w+ *= *)?(?:!(?!=)|%(?=[%a-z])).*$", re.MULTILINE)


@dataclass(frozen=True)
class Label:
    name: str = "DataLoader"
    place: str = ""
    phase: Phase | None = None


def named(name: str) -> Label:
    """The label of an object that is reached as `name`. The last part says most: `trainer.data['val']`."""
    return Label(name, "", _phase(*reversed(re.split(r"[.\[]", name))))


def of_call() -> Label:
    """The label of what the user's current call returns, followed out through the functions that return it."""
    frame = places.users_frame()
    if frame is None:
        return Label()
    place = places.describe(frame.f_code.co_filename, frame.f_lineno)
    name, function = None, frame.f_code.co_name
    arguments: list[str] = []
    path: tuple[int | str, ...] = ()
    while frame and name is None and places.is_users(frame.f_code.co_filename):
        name, argument, path, returned = _use(
            frame.f_code, frame.f_code.co_filename, frame.f_lasti, frame.f_lineno, path
        )
        arguments.append(argument)
        frame = frame.f_back if returned else None
    keys = [step for step in path if isinstance(step, str)]
    return Label(name or "DataLoader", place, named(name or "").phase or _phase(*keys, *arguments, function))


def _phase(*texts: str) -> Phase | None:
    """Like phase_of, but a text that names both phases, such as `train_and_test`, names neither."""
    for text in texts:
        phases = {phase_of(word) for word in words(text)} - {None}
        if len(phases) == 1:
            return phases.pop()
    return None


@functools.lru_cache(maxsize=256)
def _use(
    code: CodeType, filename: str, offset: int, line: int, path: tuple[int | str, ...]
) -> tuple[str | None, str, tuple[int | str, ...], bool]:
    """A call's target, its first argument, where in the statement's value it lands, and whether that is returned."""
    parents = _parents("".join(linecache.getlines(filename)))
    call = _call_at(code, offset, line, [node for node in parents if isinstance(node, ast.Call)])
    if call is None:
        return None, "", path, False
    first = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "dataset")][:1]
    argument = ast.unparse(first[0]) if first and not isinstance(first[0], ast.Call) else ""
    node: ast.AST = call
    while True:
        parent = parents[node]
        if isinstance(parent, (ast.Tuple, ast.List)):
            path = (parent.elts.index(node), *path)  # type: ignore[arg-type]
        elif isinstance(parent, ast.Dict):
            key = next((key for key, value in zip(parent.keys, parent.values, strict=True) if value is node), None)
            path = (str(key.value), *path) if isinstance(key, ast.Constant) else path
        elif isinstance(parent, ast.keyword) and parent.arg:
            return parent.arg, argument, (), False
        elif isinstance(parent, (ast.Assign, ast.AnnAssign, ast.NamedExpr)):
            target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
            return _target(target, path), argument, (), False
        elif not isinstance(parent, ast.IfExp):
            return None, argument, path, isinstance(parent, (ast.Return, ast.Lambda))
        node = parent


def _target(target: ast.expr, path: tuple[int | str, ...]) -> str:
    while isinstance(target, (ast.Tuple, ast.List)):
        if not path or not isinstance(path[0], int) or path[0] >= len(target.elts):
            return "DataLoader"
        target, path = target.elts[path[0]], path[1:]
    return ast.unparse(target) + "".join(f"[{step!r}]" for step in path)


def _call_at(code: CodeType, offset: int, line: int, calls: list[ast.Call]) -> ast.Call | None:
    calls = [call for call in calls if call.lineno <= line <= (call.func.end_lineno or 0)]
    if len(calls) > 1 and hasattr(code, "co_positions"):
        _, end_line, _, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        calls = [call for call in calls if (call.end_lineno, call.end_col_offset) == (end_line, end)]
    elif len(calls) > 1:  # Python 3.10 has no columns
        calls = [call for call in calls if "loader" in ast.unparse(call.func).lower()]
    return calls[0] if len(calls) == 1 else None


@functools.lru_cache(maxsize=4)
def _parents(source: str) -> dict[ast.AST, ast.AST]:
    for text in (source, _MAGIC.sub(r"\1pass", source)):  # IPython keeps a cell as typed, with its !commands
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            continue
        return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    return {}
