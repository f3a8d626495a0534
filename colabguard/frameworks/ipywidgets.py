"""ipywidgets: a widget talks to the browser through the kernel, so one that outlives the cell must be made there."""

from __future__ import annotations

import ipywidgets

from colabguard.state.adapters import Adapters


def adapt(adapters: Adapters) -> None:
    adapters.refuse(ipywidgets.Widget, "a widget")
