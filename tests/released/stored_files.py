"""The stored files as the releases lay them out, and what in them names a machine."""

import hashlib
import importlib.metadata
import json
import math
import struct
import sys
from pathlib import Path

import xxhash

RELEASES = {name: Path(__file__).parent / "stored" / name for name in ("5456162", "61c5c96")}  # formats 1 and 2
STORED = RELEASES["5456162"]  # which alone has runs and sizes too
WORK = "/content"  # stands for the working directory
_FOOTER = struct.Struct("<QQ16s")


def versions(program):
    """What a program's pickles and digests depend on."""
    modules = importlib.metadata.packages_distributions()
    found = {name: importlib.metadata.version(modules[name][0]).split(".")[:2] for name in ("IPython", *program.needs)}
    return {"python": f"{sys.version_info[0]}.{sys.version_info[1]}"} | {k: ".".join(v) for k, v in found.items()}


def relocated(checkpoint, cwd, path):
    """A checkpoint names its directory, sys.path or its run's folder in its JSON index. Its data stays."""
    _, length, magic = _FOOTER.unpack(checkpoint[-_FOOTER.size :])
    index_at = len(checkpoint) - _FOOTER.size - length
    index = json.loads(checkpoint[index_at : -_FOOTER.size])
    meta = index["meta"].get("meta", index["meta"])  # format 1 nests a call's
    if "process" in meta:
        meta["process"] |= {"cwd": cwd, "path": path}
    if "run" in meta:
        meta["run"] = "a run that has ended"
    text = json.dumps(index).encode()
    body = bytearray(index_at)  # the gaps between its pieces may hold parts of an older index
    for offset, size, _ in index["pieces"]:
        body[offset : offset + size] = checkpoint[offset : offset + size]
    return bytes(body) + text + _FOOTER.pack(xxhash.xxh3_64_intdigest(text), len(text), magic)


def machine_key(runtime):
    """Under which the release remembers sizes for a run's `runtime`, with no --ram-limit."""

    def coarse(size):
        return round(16 * math.log2(max(size / 2**20, 1)))

    gpus = [(gpu["name"], coarse(gpu["total"])) for gpu in runtime["gpus"]]
    return json.dumps([runtime["cpus"], coarse(runtime["ram"]), coarse(runtime["shm"]), gpus, runtime["tpu"], None])


def command_file(command, cwd, script):
    """The name under which the release remembers sizes for a command. It depends on the working directory."""

    def digest(*parts):
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    key = digest(command, str(cwd), [digest(script.read_bytes())])
    return hashlib.sha256(key.encode()).hexdigest()[:32] + ".json"
