"""Fits darknet's .cfg by raising `subdivisions`: it holds `batch / subdivisions` images, and steps after `batch`."""

from __future__ import annotations

import re

from colabguard.knobs.configs.document import Document
from colabguard.knobs.configs.formats import Setting
from colabguard.probe import Probe
from colabguard.records import Change, Fidelity, Knob, Origin


def is_darknet(document: Document) -> bool:
    return document.path.lower().endswith(".cfg") and _option(document, "batch") is not None


def edits(document: Document, probe: Probe) -> dict[tuple[int, int], str]:
    batch, parts = _option(document, "batch"), _option(document, "subdivisions")
    old = parts.value if parts else 1
    if batch is None or not 0 < old <= batch.value:
        return {}
    place = document.place(parts or batch)
    knob = Knob("batch", "train", batch.value // old, "batch / subdivisions", place, Origin.CONFIG, keeps_total=True)
    limit = probe.limit(knob)
    if limit == knob.value:
        return {}
    size = next(size for size in range(max(limit, 1), 0, -1) if batch.value % size == 0)
    new = batch.value // size
    if any(each.keys[-1].lower() == "batch_normalize" and each.value for each in document.settings):
        fidelity, reason = Fidelity.APPROXIMATE, "batch normalisation sees fewer images at once"
    else:
        fidelity, reason = Fidelity.EQUIVALENT, f"each step still sees {batch.value} images"
    probe.changed(Change("subdivisions", place, old, new, fidelity, reason, "batch", size))
    if parts:
        return {(parts.start, parts.end): str(new)}
    ending = re.compile(r"\r?\n|$").search(document.text, batch.end)
    assert ending
    return {(ending.start(), ending.start()): (ending[0] or "\n") + f"subdivisions={new}"}


def _option(document: Document, name: str) -> Setting | None:
    wanted = (["net", name], ["network", name])
    return next((each for each in document.settings if [key.lower() for key in each.keys] in wanted), None)
