"""Reads what the first release stored in place of remedies and facts."""

from __future__ import annotations

import json
from typing import Any

from colabguard.records import codec, facts
from colabguard.records.remedies import Ceiling, Remedy, Split

_PLAIN = {
    "sink-only:batch": facts.TrainerAccumulates(),
    "built-from-size": facts.BuiltFromSize(),
    "not-batch:-b": facts.FlagIsNoBatch(),
    "unsplittable": facts.Unsplittable(),
}


def remedies(rows: Any) -> tuple[Remedy, ...]:
    """Its "ceilings", among which a split stood as one. Raises ValueError if they are damaged."""
    ceilings = codec.decode(tuple[Ceiling, ...], rows)
    return tuple(Split(each.phases[0], each.old, each.new) if each.kind == "split" else each for each in ceilings)


def fact(text: str) -> facts.Fact:
    """Raises ValueError, KeyError or TypeError if it is damaged."""
    match text.split(":", 1):
        case "computes", name:
            return facts.ComputesWith(name)
        case "opened", path:
            return facts.Opened(path)
        case "choices", sizes:
            written, accepted = sizes.split(":")
            return facts.Choices(int(written), tuple(int(each) for each in accepted.split(",") if each))
        case "wrote", setting:
            return facts.Wrote(*json.loads(setting))
        case "stale", setting:
            return facts.Overwritten(*json.loads(setting))
        case "keras-steps", argument:
            (name, place), steps, batch = json.loads(argument)
            return facts.StepsAt(name, place, steps, batch)
    return _PLAIN[text]
