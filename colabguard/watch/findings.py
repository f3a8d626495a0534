"""Reads from the disk what a diagnosis needs, and adds it to the evidence. The diagnosis itself reads nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
from importlib import metadata

from colabguard.diagnosis import attempts, building, setting
from colabguard.records import Frame
from colabguard.records.run import Evidence, RunRecord
from colabguard.watch import darknet


def gather(evidence: Evidence, run: RunRecord) -> Evidence:
    """Complete the last attempt's evidence. Reading takes time, so a first diagnosis says what is worth it."""
    evidence.unopened = darknet.unreadable(evidence)
    found = None if evidence.succeeded else attempts.explain(evidence, run)
    if found.cause in attempts.FROM_BAD_DATA if found else evidence.unopened:
        evidence.bad_data = darknet.problems(evidence)
    if found:
        evidence.source = "\n".join("".join(linecache.getlines(file)) for file in building.files(found, evidence))
        for package in setting.packages(found, evidence):
            with contextlib.suppress(metadata.PackageNotFoundError):
                evidence.versions[package] = metadata.version(package)
    return evidence


def with_text(frame: Frame) -> Frame:
    """The frame with its line of source."""
    linecache.checkcache(frame.file)  # the user may have edited the script since an earlier run
    return dataclasses.replace(frame, text=linecache.getline(frame.file, frame.line).strip()[:300])
