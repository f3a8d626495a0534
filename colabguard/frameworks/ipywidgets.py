"""ipywidgets: a widget talks to the browser through the kernel, so one that outlives the cell must be made there."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import ipywidgets

if TYPE_CHECKING:
    from colabguard.state.adapters import Adapters


def adapt(adapters: Adapters) -> None:
    adapters.reducers[ipywidgets.Widget] = _refuse


def _refuse(_: Any) -> Any:
    from colabguard.state.adapters import Unmovable

    raise Unmovable("a widget")
