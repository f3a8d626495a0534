"""Which names are sizes, and for which phase."""

from __future__ import annotations

import re

from colabguard.records import Kind, Phase

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_EVAL = {"val", "valid", "validation", "validate", "eval", "evaluate", "evaluation", "test", "testing", "dev"}
_EVAL |= {"predict", "prediction", "infer", "inference"}
_TRAIN = {"train", "training", "fit"}
_FILLER = {"per", "device", "gpu", "mini", "micro", "default", "data", "loader", "dataloader"}
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(["batchsize", "batch", "bs", "bsz", "batchsz", "minibatchsize", "imsbatch", "samples"], "batch"),
    **dict.fromkeys(["numworkers", "workers", "nworkers", "numworker"], "workers"),
    **dict.fromkeys(["prefetchfactor", "prefetch"], "prefetch"),
}


def words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def kind_of(name: str, batch_name: str | None = None) -> Kind | None:
    """What a variable, flag or key of this name sizes. `batch_name` is the user's --batch."""
    if batch_name and name.lstrip("-").replace("-", "_") == batch_name.lstrip("-").replace("-", "_").split(".")[-1]:
        return "batch"
    parts = words(name)
    core = "".join(word for word in parts if word not in _EVAL | _TRAIN | _FILLER)
    if core == "samples" and "per" not in parts:
        return None
    kind = _KINDS.get(core)
    return None if batch_name and kind == "batch" else kind


def phase_of(*context: str) -> Phase | None:
    """The phase that the nearest label names. Give the name first, then what encloses it."""
    for text in context:
        for word in words(text):
            if word.removesuffix("loader").removesuffix("set") in _EVAL:
                return "eval"
            if word.removesuffix("loader").removesuffix("set") in _TRAIN:
                return "train"
    return None
