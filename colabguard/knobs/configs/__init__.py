"""Sizes in config files: YAML, JSON, TOML, INI, Python, protobuf text and darknet's .cfg."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

from colabguard.knobs.configs import darknet
from colabguard.knobs.configs.copies import write_copy
from colabguard.knobs.configs.document import LARGEST, Document, is_config, is_named_as_config, load, size_of
from colabguard.knobs.configs.formats import Setting
from colabguard.knobs.fitting import fit, is_copy, knob_at
from colabguard.probe import Probe
from colabguard.records import Knob, Origin
from colabguard.sizing.names import phase_of, words
from colabguard.system.places import describe

__all__ = ["LARGEST", "fit_copy", "fit_document", "is_config", "is_named_as_config", "knobs_in", "read"]

_MOST_KNOBS = 100  # a file with more is a log or a dataset


def read(path: str, probe: Probe) -> Document | None:
    """The user's config file, if it may hold a size."""
    path = os.path.abspath(path)
    if (size_of(path) or 0) > LARGEST:
        # Large JSON or text is nearly always a dataset, which deserves no remark.
        if not path.lower().endswith((".json", ".txt")) or is_named_as_config(path):
            probe.note(f"{describe(path)} is over {LARGEST // 10**6} MB, so it was not searched for sizes.")
        return None
    document = load(path, probe.plan.batch_name)
    if document and document.unreadable:
        probe.note(f"{describe(path)} was not searched for sizes, because {document.unreadable}.")
    return document if document and not is_copy(path, probe) else None


def knobs_in(document: Document, probe: Probe) -> list[tuple[Setting, Knob]]:
    """The file's sizes. One that evaluation takes from training by an alias is none, since both would change."""
    found = list(itertools.islice(_knobs(document, probe), _MOST_KNOBS + 1))
    trained = {setting.start for setting, knob in found if knob.phase != "eval"}
    own = [(setting, knob) for setting, knob in found if knob.phase != "eval" or setting.start not in trained]
    return own if len(found) <= _MOST_KNOBS else []


def _knobs(document: Document, probe: Probe) -> Iterator[tuple[Setting, Knob]]:
    for setting in document.settings:
        keys = setting.keys
        if len(keys) > 1 and phase_of(keys[-1]) and len(words(keys[-1])) == 1:
            keys = (*keys[:-2], keys[-1], keys[-2])  # batch_size: {train: 64, val: 128}
        if knob := knob_at(keys, setting.value, setting.name, "", Origin.CONFIG, probe):
            yield setting, replace(knob, place=document.place(setting), file=describe(document.path))


def fit_document(document: Document, probe: Probe) -> bytes | None:
    """Report a file's sizes. Returns its content with the lower ones, or None if none is lower."""
    if darknet.is_darknet(document):
        edits = darknet.edits(document, probe)
    else:
        fitted = ((setting, fit(knob, probe)) for setting, knob in knobs_in(document, probe))
        edits = {(setting.start, setting.end): str(value) for setting, value in fitted if value != setting.value}
    return document.edited(edits) if edits else None


def fit_copy(document: Document, probe: Probe, *, neighbours: bool = False) -> str | None:
    """Report a file's sizes. Returns the path of a copy with the lower ones, or None if none is lower."""
    data = fit_document(document, probe)
    try:
        return None if data is None else write_copy(document.path, data, probe.folder, neighbours=neighbours)
    except OSError as error:
        probe.note(f"{describe(document.path)} is used unchanged, because no copy of it could be made: {error}.")
        return None
