"""What the user types wins over a checkpoint that an earlier run made with a smaller batch."""

from __future__ import annotations

from typing import Any

from colabguard.probe import Probe
from colabguard.records import Change, Fidelity, codec, events
from colabguard.records.plan import Plan


def meta_of(probe: Probe) -> dict[str, Any]:
    """For a checkpoint's index: the attempt's remedies and options, and the batches that any process has lowered."""
    plan = probe.plan
    heard = events.EventLog(probe.folder).read() if plan.remedies else []
    lowered = [each.change for _, each in heard if isinstance(each, events.Changed) and each.change.kind == "batch"]
    then = Plan(plan.remedies, batch_name=plan.batch_name, keep_batch=plan.keep_batch)
    return {"plan": codec.encode(then), "lowered": codec.encode(lowered)}


def plan_of(meta: dict[str, Any]) -> Plan:
    return codec.decode(Plan, meta["plan"])


def contradiction(meta: dict[str, Any], now: Plan) -> str | None:
    """The option that rules a checkpoint out, if one does. It completes "because"."""
    then, lowered = plan_of(meta), codec.decode(list[Change], meta["lowered"])
    if not (sizes := [each.new for each in then.ceilings if each.kind == "batch"]):
        return None
    made = f"the batch size was {min(sizes)} when it was saved"
    if min(sizes) < now.min_batch:
        return f"{made}, and --min-batch is {now.min_batch}"
    # One that was itself made under --keep-batch holds work that the user has accepted.
    if now.keep_batch and not then.keep_batch and any(each.fidelity == Fidelity.CHANGED for each in lowered):
        return f"{made}, and --keep-batch is given"
    if (name := now.batch_name) and name != then.batch_name and not any(name in each.name for each in lowered):
        return f"{made}, and --batch names another size"
    return None
