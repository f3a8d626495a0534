"""Reads the checkpoints of ColabGuard 0.1.0, whose index has no "format", as if this release had written them."""

from __future__ import annotations

from colabguard.records import codec, released
from colabguard.state.archive import Archive, Damaged

FORMAT = 3


def upgraded(checkpoint: Archive) -> Archive:
    meta = checkpoint.meta
    if meta.get("format", 1) not in (1, 2, FORMAT) or "serial" not in meta:
        raise Damaged("another release of ColabGuard wrote it")
    if "format" not in meta:
        if "slots" in meta:  # a call's
            meta |= {name.replace(" ", "_"): value for name, value in meta.pop("meta").items()}
            aspects = {name: meta[name] for name in ("data", "layout", "outline") if name in meta}
            meta["identity"] = {"setup": meta["identity"], **aspects}
        else:
            meta["identity"] = meta.get("inputs")
        meta["plan"] = {"remedies": codec.encode(released.remedies(meta.get("ceilings", [])))}
        meta["lowered"] = [change for change in meta.get("changes", ()) if change["kind"] == "batch"]
    return checkpoint
