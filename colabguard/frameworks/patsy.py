"""patsy: a formula's design refuses to be pickled, although it is plain Python."""

from __future__ import annotations

import sys

from colabguard.frameworks import _plain
from colabguard.state.adapters import Adapters


def adapt(adapters: Adapters) -> None:
    for name in [name for name in sys.modules if name.startswith("patsy.")]:
        for cls in vars(sys.modules[name]).values():
            if isinstance(cls, type) and cls.__module__ == name and "__getstate__" in vars(cls):
                _plain.adapt(adapters, f"{cls.__module__}.{cls.__qualname__}")
