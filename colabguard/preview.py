"""--dry-run: the runtime and the knobs, with nothing run."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from colabguard.knobs import command
from colabguard.probe import Probe
from colabguard.records.run import RunRecord
from colabguard.storage.scratch import scratch
from colabguard.watch.reports import Reports

_KINDS = {"batch": "batch size", "split": "batch size", "workers": "workers", "prefetch": "prefetch"}
_PHASES = {"train": "training ", "eval": "evaluation ", "either": ""}


def of_command(text: str, run: RunRecord) -> str:
    return _listing(run, lambda probe: command.preview(text, os.getcwd(), probe))


def of_cell(cell: Any, shell: Any, run: RunRecord) -> str:
    return _listing(run, lambda probe: _search(cell, shell, probe))


def _listing(run: RunRecord, search: Callable[[Probe], object]) -> str:
    job = dataclasses.replace(run, attempts=[]).begin((), ())
    with scratch() as place:
        folder = place.attempt_folder(job.plan(None))
        with contextlib.closing(Probe(str(folder), "cell")) as probe:
            search(probe)
        Reports(folder, job).update(set())
    lines = [run.runtime.details(), ""]
    for knob in (each for each in job.attempt.knobs if each.kind in _KINDS):
        what = (_PHASES[knob.phase] if knob.kind == "batch" else "") + _KINDS[knob.kind]
        lines.append(f"{what:<22}{knob.name} = {knob.value}" + (f"  ({knob.place})" if knob.place else ""))
    if not job.attempt.knobs:
        lines.append("No sizes were found. Loaders are also found as they run, and --batch NAME names an unusual one.")
    return "\n".join([*lines, *run.notes, "", "Nothing was run."])


def _search(cell: Any, shell: Any, probe: Probe) -> None:
    from colabguard.knobs import live, source
    from colabguard.launch import choice
    from colabguard.state import reach
    from colabguard.state.inputs import Home

    tree = source.fit_tree(cell.parse(), cell.filename, probe, shell.user_ns)
    live.fit_variables(choice.survey(cell, Home(shell.user_ns, shell), None).ends, shell.user_ns, probe)
    for method, texts in filter(None, map(reach.shell_call, ast.walk(tree))):
        if method in ("system", "getoutput") or texts[:1] in (["bash"], ["sh"], ["run"]):
            text = f"python {texts[-1]}" if texts[0] == "run" else texts[-1]
            command.preview(shell.var_expand(text), os.getcwd(), probe)
