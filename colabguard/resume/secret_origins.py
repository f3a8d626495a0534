"""Which of a cell's statements fetch its secrets. A checkpoint holds none, so a new kernel runs those again."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from colabguard.knobs.values import names_in
from colabguard.records import secrets
from colabguard.system import faults

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


class SecretOrigins:
    def __init__(self, statements: list[ast.stmt], filename: str, namespace: dict[str, Any]) -> None:
        self._statements, self._filename, self._namespace = statements, filename, namespace
        secrets.seen.clear()
        self._seen = 0
        self.positions: list[int] = []

    def after(self, position: int) -> None:
        """Learn the secrets that this statement has brought."""
        _learn(names_in(self._statements[position], ast.Store), self._namespace)
        self.positions += [position] * (len(secrets.seen) > self._seen)
        self._seen = len(secrets.seen)

    def fetch_again(self, positions: list[int], trained: list[int]) -> None:
        """Run those statements and the definitions before them, apart from the notebook's variables."""
        namespace = dict(self._namespace)
        for position, statement in enumerate(self._statements[: max(positions, default=-1) + 1]):
            is_long = position in trained or isinstance(statement, ast.For | ast.While)
            if isinstance(statement, _DEFINITIONS) or (position in positions and not is_long):
                with faults.tolerated("fetching a secret again"):  # the checkpoint is then refused
                    exec(compile(ast.Module([statement], []), self._filename, "exec"), namespace)
                    _learn(names_in(statement, ast.Store), namespace)
        self._seen = len(secrets.seen)


def _learn(names: Iterable[str], namespace: dict[str, Any]) -> None:
    secrets.known()  # the kernel may have been asked for one
    secrets.learn_variables({name: namespace.get(name) for name in names})
