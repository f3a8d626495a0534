"""statsmodels: its pickle of a model's data evaluates the formula again, where the notebook's names are unknown."""

from __future__ import annotations

from colabguard.frameworks import _plain
from colabguard.state.adapters import Adapters


def adapt(adapters: Adapters) -> None:
    _plain.adapt(adapters, "statsmodels.base.data.ModelData")
