"""Checks the files that a darknet command names. Darknet trusts them, and crashes without a word on a bad one."""

from __future__ import annotations

import codecs
import contextlib
import os
import shlex
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from colabguard.diagnosis import text
from colabguard.records import Program
from colabguard.records.run import Evidence

MAX_PROBLEMS = 5
MAX_SECONDS = 20.0  # a dataset on Drive can take hours to read
_MAX_BYTES = 64_000_000

Section = dict[str, tuple[str, int]]  # each key's value and line; the key "" has the section's name


def problems(evidence: Evidence) -> tuple[str, ...]:
    """What is wrong with the data of the last darknet command, each with its file and line."""
    program = _program(evidence)
    try:
        found = tuple(islice(_check(program, bool(evidence.unopened)), MAX_PROBLEMS + 1)) if program else ()
    except UnicodeError as error:
        return (f"{error} is not UTF-8 text (PowerShell's > writes UTF-16), so darknet cannot read it.",)
    return found if len(found) <= MAX_PROBLEMS else (*found[:MAX_PROBLEMS], "There are more problems than these.")


def unreadable(evidence: Evidence) -> str | None:
    """Darknet's complaint about a file that it could not read. It then stops or goes on, with status 0 either way."""
    lines = text.lines(evidence.log) if _program(evidence) else ()
    complaints = ("Couldn't open file: ", 'Cannot load image "')
    return next((text.shorten(line) for line in lines if line.startswith(complaints)), None)


def _program(evidence: Evidence) -> Program | None:
    if evidence.errors and not evidence.command and "CalledProcessError" not in evidence.errors[0].types:
        return None  # Python failed, whatever darknet did before
    if evidence.command and not any(word in evidence.command for word in ("darknet", "$", ".sh", "python", "make")):
        return None
    for program in reversed(evidence.programs):
        if program.argv and _is_darknet(program.argv[0]):
            return program
    try:
        lexer = shlex.shlex(evidence.command or "", posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = list(lexer)
    except ValueError:
        return None
    cwd = "."
    for index, word in enumerate(words):
        if index and words[index - 1] == "cd":
            cwd = os.path.join(cwd, os.path.expanduser(word))
        elif _is_darknet(word):
            return Program(tuple(words[index:]), os.path.abspath(cwd))
    return None


def _is_darknet(path: str) -> bool:
    return os.path.basename(path) in ("darknet", "darknet.exe")


def _check(program: Program, complained: bool) -> Iterator[str]:
    root = Path(program.cwd)
    cfg = next((word for word in program.argv if word.endswith(".cfg")), None)
    sections = _sections(root / cfg) if cfg else []
    heads = [section for section in sections if section[""][0] in ("yolo", "region")]
    if cfg:
        yield from _filters(cfg, sections)
    if program.argv[1:3] != ("detector", "train") or len(program.argv) < 4:
        return
    data = _sections(root / program.argv[3])[0]
    classes = _integer(heads[0], "classes", 20) if heads else _integer(data, "classes", 20)
    if "train" in data:
        listing, line = data["train"]
        if os.path.isfile(root / listing):
            yield from _encoding(root, listing) if complained else ()
            yield from _images(root, listing, classes)
        else:
            yield f"{program.argv[3]}, line {line}: the list of images {listing!r} does not exist."


def _filters(cfg: str, sections: list[Section]) -> Iterator[str]:
    for before, head in zip(sections, sections[1:], strict=False):
        if head[""][0] not in ("yolo", "region") or "filters" not in before:
            continue
        classes = _integer(head, "classes", 20)
        anchors = len(head["mask"][0].strip(",").split(",")) if "mask" in head else _integer(head, "num", 1)
        wanted = anchors * (classes + _integer(head, "coords", 4) + 1)
        if _integer(before, "filters", wanted) != wanted:
            value, line = before["filters"]
            yield f"{cfg}, line {line}: filters={value} does not match classes={classes}. It must be {wanted}."


def _encoding(root: Path, listing: str) -> Iterator[str]:
    """The list's byte order mark and CRLF, which some builds of darknet take for part of a path."""
    start = _read(root / listing)[:4096]
    if start.startswith(codecs.BOM_UTF8):
        yield f"{listing}, line 1: the file begins with a byte order mark. Save it as plain UTF-8."
    if b"\r\n" in start:
        yield f"{listing}, line 1: its lines end in CRLF, which darknet may take for part of a path. Save it with LF."


def _images(root: Path, listing: str, classes: int) -> Iterator[str]:
    deadline = time.monotonic() + MAX_SECONDS
    images = _lines(root / listing)
    if not any(images):
        yield f"{listing} lists no images."
    for number, image in enumerate(images, 1):
        if time.monotonic() > deadline:
            return
        if not image:
            continue
        if not os.path.isfile(root / image):
            yield f"{listing}, line {number}: the image {text.shorten(image)!r} does not exist."
        elif not os.path.getsize(root / image):
            yield f"{listing}, line {number}: the image {image!r} is empty."
        elif label := _label_file(root, image):
            shown = label.relative_to(root) if label.is_relative_to(root) else label
            for line, box in enumerate(_lines(label), 1):
                if box and (problem := _box(box, classes)):
                    yield f"{shown}, line {line}: {problem} ({text.shorten(box, 80)})."
        else:
            yield f"{listing}, line {number}: the image {image!r} has no label file."


def _label_file(root: Path, image: str) -> Path | None:
    """An image's labels. The original darknet swaps names in the path; its forks also look beside the image."""
    beside = swapped = os.path.splitext(image)[0] + ".txt"
    for name in ("images", "JPEGImages", "raw"):
        swapped = swapped.replace(name, "labels", 1)
    return next((root / path for path in (swapped, beside) if os.path.isfile(root / path)), None)


def _box(line: str, classes: int) -> str | None:
    try:
        label, *numbers = line.split()
        index, (x, y, width, height) = int(label), map(float, numbers)
    except ValueError:
        return "a label must be a whole class number, then x, y, width and height"
    if not 0 <= index < classes:
        return f"class {index} is out of range, for classes={classes} allows 0 to {classes - 1}"
    if not (0 <= x <= 1 and 0 <= y <= 1 and width <= 1 and height <= 1):
        return "the box is outside the image; its numbers must be fractions between 0 and 1"
    if x in (0, 1) or y in (0, 1):
        return f"the box's centre is at the very {'corner' if x in (0, 1) and y in (0, 1) else 'edge'} of the image"
    return None if width > 0 and height > 0 else "the box has no area"


def _sections(path: Path) -> list[Section]:
    sections: list[Section] = [{"": ("", 0)}]
    for number, line in enumerate(_lines(path), 1):
        key, equals, value = line.partition("=")
        if line.startswith("["):
            sections.append({"": (line.strip("[] "), number)})
        elif equals and key and not line.startswith(("#", ";")):
            sections[-1].setdefault(key.strip(), (value.strip(), number))
    return sections


def _integer(section: Section, key: str, default: int) -> int:
    try:
        return int(section[key][0].partition("#")[0])
    except (KeyError, ValueError):
        return default


def _lines(path: Path) -> list[str]:
    if b"\0" in (data := _read(path)):
        raise UnicodeError(path)
    return [line.strip() for line in text.decode(data).split("\n")]


def _read(path: Path) -> bytes:
    if os.path.isfile(path):  # opening a pipe would block
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(_MAX_BYTES)
    return b""
