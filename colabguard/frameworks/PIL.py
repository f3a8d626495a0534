"""Pillow: a picture whose pixels are in memory packs into a few bytes more than those."""

from __future__ import annotations

import importlib
import marshal
import sys
from typing import Any

from colabguard.state.adapters import Adapters, Packer

_ATOMS = {type(None), bool, int, float, str, bytes}
_PLAIN = _ATOMS | {tuple}


def adapt(adapters: Adapters) -> None:
    adapters.packers["PIL.Image.Image"] = Packer(_pack, _unpack, _put, _fits)


def _parts(picture: Any) -> tuple[str, Any, dict[str, Any]] | None:
    """The name and the value of its native part, and its other attributes. None unless those are plain."""
    if not type(picture).__module__.startswith("PIL."):
        return None
    attributes = vars(picture).copy()
    name = "_im" if "_im" in attributes else "im"
    core, info = attributes.pop(name, None), attributes.pop("info", None)
    # Only the picture, this function and the call may hold `info`, since it is copied.
    if type(core).__name__ != "ImagingCore" or type(info) is not dict or sys.getrefcount(info) > 3:
        return None
    if not _PLAIN.issuperset(map(type, attributes.values())):
        for key, value in [pair for pair in attributes.items() if type(pair[1]) not in _PLAIN]:
            if key[0] == "_":  # what a file's reader keeps, which the picture's own pickle drops too
                attributes[key] = None
            elif type(value) not in (list, dict) or value:
                return None
    if info and not _PLAIN.issuperset(map(type, info.values())):
        return None
    attributes["info"] = info
    return name, core, attributes


def _fits(picture: Any) -> bool:
    return _parts(picture) is not None


def _pack(picture: Any) -> bytes | None:
    if not (parts := _parts(picture)):
        return None
    name, core, attributes = parts
    mode, (width, height), cls = core.mode, core.size, type(picture)
    if not 0 < width * height <= 2**16:
        pixels = picture.tobytes()
    else:  # tobytes() takes several times as long for a small one
        encoder = sys.modules["PIL.Image"].core.raw_encoder(mode, mode)
        encoder.setimage(core, (0, 0, width, height))
        pixels = encoder.encode(4 * width * height)[2]
    return marshal.dumps((cls.__module__, cls.__name__, name, mode, core.size, attributes, pixels), 2)


def _unpack(data: Any) -> Any:
    module, name, *state = marshal.loads(data)
    picture = object.__new__(getattr(sys.modules.get(module) or importlib.import_module(module), name))
    _fill(picture, *state)
    return picture


def _put(picture: Any, data: bytes) -> None:
    _fill(picture, *marshal.loads(data)[2:])


def _fill(picture: Any, name: str, mode: str, size: tuple[int, int], attributes: dict[str, Any], pixels: bytes) -> None:
    native = sys.modules["PIL.Image"].core
    core = native.new(mode, size)
    if pixels:
        decoder = native.raw_decoder(mode, mode)
        decoder.setimage(core, (0, 0, *size))
        decoder.decode(pixels)
    attributes[name] = core
    picture.__dict__ = attributes
