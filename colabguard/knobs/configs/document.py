"""A config file in memory, which comes out again byte for byte but for the numbers that were changed."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from colabguard.knobs.configs import formats
from colabguard.knobs.configs.formats import Setting, Unreadable
from colabguard.sizing.names import mentions_size
from colabguard.system import procfs
from colabguard.system.places import describe

LARGEST = 1_000_000  # bytes

_YAML = (".yaml", ".yml")
_BRACES = (".json", ".jsonc", ".json5", ".jsonnet", ".pbtxt", ".prototxt", ".textproto", ".txtpb")
_SECTIONS = (".toml", ".ini", ".gin")
_ANY = (".cfg", ".conf", ".config")  # only the content tells
SUFFIXES = (*_YAML, *_BRACES, *_SECTIONS, *_ANY, ".py")


@dataclass(frozen=True)
class Document:
    path: str
    data: bytes
    text: str
    settings: tuple[Setting, ...]
    unreadable: str = ""  # why it has no settings; it completes "because"

    def place(self, setting: Setting) -> str:
        return describe(self.path, len(re.findall(r"\r\n|\r|\n", self.text[: setting.start])) + 1)

    def edited(self, edits: Mapping[tuple[int, int], str]) -> bytes:
        text = self.text
        for (start, end), new in sorted(edits.items(), reverse=True):
            text = text[:start] + new + text[end:]
        old, edited = (each.encode("utf-8", "surrogateescape") for each in (self.text, text))
        return self.data.removesuffix(old) + edited  # after its byte order mark, if it has one


def is_config(path: str, *, given: bool = False) -> bool:
    """Whether the path names a config. A text file counts only if its name says so or a program is `given` it."""
    path = path.lower()
    return path.endswith(SUFFIXES) or (path.endswith(".txt") and (given or is_named_as_config(path, folders=2)))


def is_named_as_config(path: str, folders: int = 0) -> bool:
    *parents, name = path.lower().split(os.sep)
    in_folder = any(re.fullmatch("conf(?:ig)?s?|cfgs?", parent) for parent in parents[::-1][:folders])
    return in_folder or bool(re.search("conf|cfg|param|setting|option|hyp|args", name))


def size_of(path: str) -> int | None:
    """The size of a plain file, or None for anything else: reading a pipe would take the data from its reader."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def contents(path: str) -> bytes | None:
    """A plain file of at most LARGEST bytes, read past our own hook on open()."""
    size = size_of(path)
    return None if size is None or size > LARGEST else procfs.read(path)


def load(path: str, batch_name: str | None = None) -> Document | None:
    """The file with its settings, or None if it cannot be read or names no size."""
    data = contents(path) or b""
    text = data.decode("utf-8-sig", "surrogateescape")
    if not mentions_size(text.replace("\0", ""), batch_name):
        return None
    try:
        return Document(path, data, text, tuple(_scan(path.lower(), text, batch_name)))
    except Unreadable as reason:
        return Document(path, data, text, (), str(reason))
    except (UnicodeError, RecursionError):
        return None


def _scan(path: str, text: str, batch_name: str | None) -> Iterable[Setting]:
    if "\0" in text:
        raise Unreadable("it is not UTF-8 text (PowerShell's > writes UTF-16). Save it as UTF-8")
    if path.endswith(".py"):
        return formats.python(text, batch_name)
    if path.endswith(".txt"):
        return formats.options(text)
    if path.endswith(_ANY) and not re.search(r"(?:^|[\r\n])[ \t]*\[[^\]\r\n]+\][ \t]*[\r\n#;]", text):
        if re.search(r"(?:^|[\r\n])[ \t]*(?:\w+[ \t]*:?[ \t]*)?\{", text):
            return formats.braces(text)
        with contextlib.suppress(Unreadable):
            return list(formats.yaml(text)) or formats.sections(text)
    if path.endswith(_YAML):
        return formats.yaml(text)
    return formats.braces(text) if path.endswith(_BRACES) else formats.sections(text)
