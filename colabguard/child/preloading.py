"""Importing ahead of the cell what the kernel has imported of the packages that the cell uses."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass

from colabguard.system import libraries, places

# They serve the kernel itself, or the spawned shell brings them in its own way.
_LEFT_OUT = ("IPython", "ipykernel", "jupyter_", "debugpy", "pydev", "_pydev", "zmq", "google.colab", "colabguard")


@dataclass(frozen=True)
class Preload:
    modules: tuple[str, ...] = ()  # the installed ones that the kernel has, in its order
    packages: frozenset[str] = frozenset()  # those that the cell uses

    @classmethod
    def of(cls, used: set[str], runs_a_file: bool) -> Preload:
        """Nobody knows yet what a module needs that has never been imported, so there every framework counts."""
        packages = set(map(package_of, used))
        if runs_a_file or packages - sys.modules.keys() - sys.stdlib_module_names:
            packages.update(libraries.names())
        return cls(tuple(_installed()), frozenset(packages))

    def missing(self) -> Iterator[str]:
        """Each once. Import it before asking for the next: it may bring in further packages."""
        given: set[str] = set()
        while True:
            packages = self.packages | set(map(package_of, sys.modules))
            due = [name for name in self.modules if package_of(name) in packages and name not in given]
            if not due:
                return
            given.update(due)
            yield from (name for name in due if name not in sys.modules)


def package_of(module: str) -> str:
    return module.partition(".")[0]


def files() -> Iterator[tuple[str, str]]:
    """Each module that was loaded from a file under its own name, with that file."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType):
            attributes = object.__getattribute__(module, "__dict__")  # getattr would wake a lazy module
            if type(file := attributes.get("__file__")) is str and attributes.get("__name__") == name:
                yield name, file


def _installed() -> Iterator[str]:
    for name, file in files():
        is_library = package_of(name) not in sys.stdlib_module_names and not name.endswith("__main__")
        if is_library and not name.startswith(_LEFT_OUT) and not places.is_users(file):
            yield name
