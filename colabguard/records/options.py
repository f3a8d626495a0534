"""The options that `%%guard` and `colabguard run` share."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields

from colabguard.records import units

STARTS = ("auto", "fork", "spawn", "kernel")


@dataclass(frozen=True)
class Options:
    ram_limit: int | None = None
    start: str = "auto"
    retries: int = 6
    min_batch: int = 1
    batch: str | None = None
    keep_batch: bool = False
    lower_batch: bool = False
    stall_timeout: float | None = None
    timeout: float | None = None
    checkpoint_every: float | None = None
    checkpoint_dir: str | None = None
    fresh: bool = False
    dry_run: bool = False
    no_dashboard: bool = False

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Options:
        given = {field.name: getattr(arguments, field.name, None) for field in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})


def add_to(parser: argparse.ArgumentParser, *, cell: bool) -> None:
    add = parser.add_argument
    add("--ram-limit", type=_size, metavar="SIZE", help="RAM that it may add (default: what is free, less a margin)")
    if cell:
        default = os.environ.get("COLABGUARD_START") or "auto"
        add("--start", type=_start, default=default, metavar="|".join(STARTS), help="how the cell's process starts")
    add("--retries", type=_number(int, 0), metavar="N", help=f"at most N retries (default: {Options.retries})")
    add("--min-batch", type=_number(int, 1), metavar="N", help="never go below this batch size")
    add("--batch", type=_name, metavar="NAME", help="the batch size's name, where it is an unusual one")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--keep-batch", action="store_true", help="never lower a training batch: stop instead")
    either("--lower-batch", action="store_true", help="lower the batch itself: faster, and another experiment")
    add("--stall-timeout", type=_number(float, 0.001), metavar="S", help="end it after S seconds of no work")
    add("--timeout", type=_number(float, 0.001), metavar="S", help="end it after S seconds, and keep its work")
    add(
        "--checkpoint-every",
        type=_number(float, 0),
        metavar="S",
        help="0 is every iteration (default: 1%% of the time)",
    )
    add("--checkpoint-dir", type=_folder, metavar="DIR", help="keep checkpoints there, to outlive the runtime")
    add("--fresh", action="store_true", help="ignore remembered sizes and checkpoints")
    add("--dry-run", action="store_true", help="show the runtime and the knobs found; run nothing")
    add("--no-dashboard", action="store_true", help="text only")


def _size(text: str) -> int:
    try:
        size = units.parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size < units.MB:
        raise argparse.ArgumentTypeError(f"{text!r} is {size} bytes, in which nothing runs. Write it like 700MB or 2g.")
    return size


def _start(text: str) -> str:
    if text not in STARTS:
        raise argparse.ArgumentTypeError(f"{text!r} (given here or in COLABGUARD_START) is none of {', '.join(STARTS)}")
    return text


def _name(text: str) -> str:
    if text.isdigit():
        raise argparse.ArgumentTypeError(
            "it takes the name of your batch size, not a number. Set the size in your code."
        )
    return text


def _folder(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if os.path.exists(path) and not os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{text!r} is a file. Name a folder.")
    return path


def _number(kind: type, least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value: float = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < math.inf:
            wanted = f"a whole number from {least}" if kind is int else "a number of seconds"
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse
