"""Tokens and passwords, taken out of what is stored or shared.

One is told by its shape, or by the name that stands before it. A value that has been told so once is known from then
on, wherever it turns up. The processes of a run pool what they know in a file of its private folder.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

HIDDEN = "***"
POOL = "secrets"  # the name of that file

_KNOWN = re.compile(
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|gsk_|xox[abp]-|wandb_v1_|KGAT_|r8_|AIza|AKIA|ya29\.|eyJ)[\w.-]{16,}"
)
# Each has what leads up to the secret as its first group. `max_tokens=512` and `pad_token="[PAD]"` are none.
_NAME = r"(?:token|secret|[_.-]?key|credentials?)"
_GIVEN = r"""(?:\\?["']?\]?\s{0,3}[=:]\s{0,3}|\s{1,3})(?:\\?["'])?"""
_LABELLED = [
    re.compile(rf"({_NAME}{_GIVEN})(?=[\w+/=.~-]{{0,200}}\d)[\w+=~-][\w+/=.~-]{{7,}}", re.IGNORECASE),
    re.compile(rf"""(--[\w-]{{0,30}}(?:token|secret|api[_-]?key){_GIVEN})[^\s"'\\-][^\s"'\\]{{5,}}""", re.IGNORECASE),
    re.compile(
        r"""((?:--pass(?:word|wd)\s{1,3}|pass(?:word|wd)\\?["']?\]?\s{0,3}[=:]\s{0,3})(?:\\?["'])?)[^\s"'\\]+""",
        re.IGNORECASE,
    ),
    re.compile(r"(\b(?:Bearer|wandb login(?: --relogin)?) )[\w+/=.~-]{16,}"),
    re.compile(r"(://)[^\s/@]{1,200}(?=@)"),
]
_SECRET_NAME = re.compile(r"(?:^|[_.-])(?:token|secret|credentials?|(?:api|access)?key|pat|auth)$", re.IGNORECASE)
_PASSWORD_NAME = re.compile(r"pass(?:word|wd|phrase)$|_p(?:ass|wd)$", re.IGNORECASE)
_OPAQUE = re.compile(r"(?=.*\d|.{20})[\w+=~-][\w+/=.~-]{11,}")  # unlike a word that a variable `token` may hold
_IN_ADDRESS = re.compile(r"://[^\s/@:]{0,200}:([^\s/@]{1,200})@")
_IN_HEADER = re.compile(r"^(?:Bearer|Basic|Token) ([\w+/=.~-]{16,})$")
_WRITTEN = re.compile(
    r"""([\w-]{1,100})["'\]]{0,2} ?[=:,] ?(?:["']([^"'\s{]+)["']|([\w+/.~-]*\d[\w+/=.~-]*)(?=\s|$))"""
)
_SHORTEST, _LONGEST = 6, 10_000
_DEEPEST, _WIDEST, _MOST_OBJECTS, _MOST_KNOWN = 5, 200, 2000, 100

_known: set[str] = set()
seen: set[str] = set()  # those that this process has come across itself
_pool = ""


def pool_in(folder: str | os.PathLike[str]) -> None:
    """From now on, share what is known with the other processes that name this folder."""
    global _pool
    _pool, unshared = os.path.join(folder, POOL), set(_known)
    _known.clear()
    known()
    for secret in unshared:
        _add(secret)
    for name, value in os.environ.items():
        learn(name, value, in_environment=True)


def known() -> list[str]:
    """The longest first, since one may hold another."""
    with contextlib.suppress(OSError, ValueError), open(_pool, encoding="ascii") as file:
        _known.update(map(json.loads, file))
    return sorted(_known, key=lambda each: (-len(each), each))


def learn(name: str, value: str, *, in_environment: bool = False) -> None:
    """Know the value as a secret if its name says so, and any secret that stands in it."""
    if not _SHORTEST <= len(value) <= _LONGEST:
        return
    is_opaque = len(value) >= 8 and value[0] not in "/." if in_environment else _OPAQUE.fullmatch(value)
    if value in _known or _PASSWORD_NAME.search(name) or (is_opaque and _SECRET_NAME.search(name)):
        _add(value)
    else:
        for match in (*_KNOWN.finditer(value), *_IN_ADDRESS.finditer(value), *_IN_HEADER.finditer(value)):
            _add(match[match.re.groups])


def learn_text(text: str) -> None:
    """Know the secrets that are written out in a cell or a command."""
    for match in _KNOWN.finditer(text):
        _add(match[0])
    for match in _WRITTEN.finditer(text):
        learn(match[1], match[2] or match[3])


def learn_variables(variables: Mapping[Any, Any]) -> None:
    """Know the secrets that these hold, or that are near the top of what they hold."""
    queue = [(str(name), value, 0) for name, value in variables.items()]
    for name, value, depth in itertools.islice(queue, _MOST_OBJECTS):
        kind = type(value)
        if kind is str:
            learn(name, value)
        elif kind is bytes and len(value) <= _LONGEST and value.isascii():
            learn(name, value.decode())
        elif depth < _DEEPEST and kind in (list, tuple) and len(value) <= _WIDEST:
            queue += ((name, each, depth + 1) for each in value)
        elif depth < _DEEPEST and not issubclass(kind, type | types.ModuleType):
            with contextlib.suppress(AttributeError, TypeError):
                parts = value if issubclass(kind, dict) else object.__getattribute__(value, "__dict__")
                pairs = itertools.islice(dict.items(parts), _WIDEST)
                queue += ((key if type(key) is str else "", each, depth + 1) for key, each in list(pairs))


def redacted(value: Any) -> Any:
    """A text, or JSON that holds texts, with stars for each secret."""
    for name, each in os.environ.items():
        learn(name, each, in_environment=True)
    secrets = known()

    def starred(text: str) -> str:
        for secret in secrets:
            while (at := text.find(secret[:12])) >= 0 and secret[:12].strip("*"):  # a long line may be cut in one
                text = text[:at] + HIDDEN + text[at + len(os.path.commonprefix([text[at:], secret])) :]
        for pattern in _LABELLED:
            text = pattern.sub(rf"\1{HIDDEN}", text)
        return _KNOWN.sub(HIDDEN, text)

    return map_texts(starred, value)


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _add(secret: str) -> None:
    if len(secret.strip("*")) < _SHORTEST:
        return
    seen.add(secret)
    if secret not in _known and len(_known) < _MOST_KNOWN:
        _known.add(secret)
        with contextlib.suppress(OSError), open(_pool, "r+", encoding="ascii", opener=_own_file) as file:
            print(json.dumps(secret), file=file)


def _own_file(path: str, flags: int) -> int:
    """Once the run's folder is gone, anyone could make one of that name."""
    if os.lstat(os.path.dirname(path) or ".").st_uid != os.geteuid():
        raise PermissionError(path)
    return os.open(path, flags | os.O_APPEND)
