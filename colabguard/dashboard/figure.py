"""The run as a plotly figure. It is built as plain JSON: plotly's validators take longer than a short cell."""

from __future__ import annotations

import json
import uuid
from typing import Any

from colabguard import units
from colabguard.dashboard import series
from colabguard.dashboard.chart import BLUE, GREY, RED, TEAL, VIOLET
from colabguard.run import Run

MIME = "application/vnd.plotly.v1+json"
CONFIG = {"displaylogo": False, "responsive": True}
SCRIPT_URL = "https://cdn.plot.ly/plotly-2.35.2.min.js"  # what Colab's own plotly loads

_GRID = "rgba(133,133,133,0.2)"
_DASHES = ("solid", "dash", "dashdot", "longdash", "dot")
_GAP = 0.08
_LABELS = 4


def figure(run: Run) -> Any:
    from plotly.graph_objects import Figure

    return Figure(spec(run))


def spec(run: Run) -> dict[str, Any]:
    """Memory, loss and use, one above the other on one time axis. No text of the user's goes in."""
    span = series.span(run)
    time_unit, time_name = (3600, "h") if span > 7200 else (60, "min") if span > 180 else (1, "s")
    memories = series.memories(run)
    size_unit, size_name = (units.GB, "GB") if max(each.limit for each in memories) >= units.GB else (units.MB, "MB")

    def trace(name: str, segments: series.Segments, axis: str, colour: str, dash: int, unit: int = 1) -> dict[str, Any]:
        points = [point for segment in segments for point in (*segment, None)][:-1]
        return {
            "type": "scatter",
            "mode": "lines" if len(points) > 1 else "markers",
            "name": name,
            "x": [point and _short(point[0] / time_unit) for point in points],
            "y": [point and _short(point[1] / unit) for point in points],
            "yaxis": axis,
            "line": {"color": colour, "width": 2, "dash": _DASHES[dash % len(_DASHES)]},
        }

    data, shapes, labels = [], [], []
    for index, memory in enumerate(memories):
        colour = TEAL if index else BLUE
        data.append(trace(memory.name, memory.segments, "y", colour, index, size_unit))
        if all(memory.limit != other.limit for other in memories[:index]):
            level = _short(memory.limit / size_unit)
            line = {"color": colour, "width": 1, "dash": "dot"}
            shapes.append({"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level, "line": line})
            name = "GPU limit" if index else "RAM limit"
            labels.append({"text": name, "xref": "paper", "x": 1, "xanchor": "right", "y": level, "yanchor": "top"})
    top = max([each.limit for each in memories] + [y for each in memories for part in each.segments for _, y in part])
    rows = [(2.0, {"title": {"text": f"Memory, {size_name}"}, "range": [0, _short(1.05 * top / size_unit)]})]
    if loss := series.loss(run):
        data.append(trace("Loss", loss, "y2", VIOLET, 0) | {"showlegend": False})
        scale = {"type": "log", "dtick": 1} if series.needs_log_scale(loss) else {}
        rows.append((1.2, {"title": {"text": "Loss"}, **scale}))
    rows.append((0.8, {"title": {"text": "Use, %"}, "range": [0, 105]}))
    for index, (name, segments) in enumerate(series.use(run).items()):
        data.append(trace(f"{name} use", segments, f"y{len(rows)}", TEAL if index else GREY, index))

    marks = series.marks(run)
    for mark in marks:
        x, line = _short(mark.time / time_unit), {"color": RED, "width": 1.5}
        shapes.append({"type": "line", "yref": "paper", "x0": x, "x1": x, "y0": 0, "y1": 1, "line": line})
    for row, mark in enumerate(reversed(marks[-_LABELS:])):
        place = {"x": _short(mark.time / time_unit), "xanchor": "right" if mark.time > span / 2 else "left"}
        place |= {"yref": "paper", "y": 1, "yanchor": "bottom", "yshift": 15 * row}
        labels.append({"text": mark.text, "font": {"color": RED}, **place})

    headroom = 24 + 15 * len(marks[-_LABELS:])
    time_axis = {"anchor": f"y{len(rows)}", "range": [0, _short(span / time_unit)], "ticksuffix": f" {time_name}"}
    layout = {
        "template": {"layout": {"font": {"family": "system-ui, sans-serif", "size": 12, "color": GREY}}},
        "height": 130 + 80 * len(rows) + headroom,
        "margin": {"l": 60, "r": 16, "t": headroom, "b": 30},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": GREY, "activecolor": BLUE},
        "hovermode": "x",
        "legend": {"orientation": "h", "x": 0, "y": -0.1, "yanchor": "top"},
        "xaxis": {"gridcolor": _GRID, "zeroline": False, **time_axis},
        "shapes": shapes,
        "annotations": [{"showarrow": False, **label} for label in labels],
        **_stacked(rows),
    }
    return {"data": data, "layout": layout}


def html(figure: dict[str, Any], fallback: str = "", url: str | None = SCRIPT_URL) -> str:
    """The figure for a page that draws only HTML, as Colab does. `fallback` stands until plotly.js has loaded.

    With no `url`, the page has loaded plotly.js already.
    """
    name = f"cg-{uuid.uuid4().hex}"
    arguments = json.dumps({**figure, "config": CONFIG}, separators=(",", ":")).replace("<", "\\u003c")
    script = f'function draw(P){{var e=document.getElementById("{name}");e.textContent="";P.newPlot(e,{arguments})}}'
    script += "if(window.Plotly)draw(Plotly);"
    if url:
        # Where RequireJS is present, plotly.js registers with it and may set no global.
        script += (
            f'else if(window.requirejs)requirejs(["{url}"],function(P){{draw(P||Plotly)}});'
            f'else{{var s=document.createElement("script");s.src="{url}";s.onload=function(){{draw(Plotly)}};'
            "document.head.appendChild(s)}"
        )
    return f'<div id="{name}" style="max-width:1040px">{fallback}</div><script>(function(){{{script}}})()</script>'


def _stacked(rows: list[tuple[float, dict[str, Any]]]) -> dict[str, Any]:
    """The y axes, from the top down, each as high as its weight."""
    scale = (1 - _GAP * (len(rows) - 1)) / sum(weight for weight, _ in rows)
    axes, top = {}, 1.0
    for number, (weight, axis) in enumerate(rows, 1):
        domain = [max(round(top - weight * scale, 3), 0), round(top, 3)]
        axes["yaxis" if number == 1 else f"yaxis{number}"] = {
            "domain": domain,
            "gridcolor": _GRID,
            "zerolinecolor": _GRID,
            **axis,
        }
        top = domain[0] - _GAP
    return axes


def _short(value: float) -> float:
    return float(f"{value:.4g}")
