"""Sizes and durations, as people write and read them."""

from __future__ import annotations

import re

MB = 10**6
GB = 10**9
MiB = 2**20
GiB = 2**30

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b|i)?|b|bytes)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """`700MB` is decimal; `1.5 GiB` and `2g` are binary."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size. Write it like 700MB, 1.5GiB or 2g.")
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return round(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def scale(count: float) -> tuple[int, int, str]:
    """The unit in which so many bytes are written: its bytes, its decimals and its name."""
    return (GB, 1, "GB") if abs(count) >= 999.5 * MB else (MB, 0, "MB") if abs(count) >= 999_500 else (1000, 0, "kB")


def size(count: float) -> str:
    unit, digits, name = scale(count)
    return f"{count / unit:,.{digits}f} {name}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
