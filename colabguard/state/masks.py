"""Keeps the secrets that are known out of a checkpoint, which often lies on a shared Drive.

Each is replaced by a mask of the same length, wherever it stands in the pickle or the index. A mask is a slow hash, so
a process that knows the secret again can tell which mask is its own, and nobody else can.
"""

from __future__ import annotations

import base64
import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from colabguard.records import secrets


@functools.cache
def mask_of(secret: str) -> str:
    data = secret.encode(errors="replace")
    hashed = hashlib.pbkdf2_hmac("sha256", data, b"colabguard", 20_000)
    return base64.urlsafe_b64encode(hashlib.shake_256(hashed).digest(len(data))).decode()[: len(data)]


class Masking:
    """For one file. `used` are the masks that have gone into it, in their order."""

    def __init__(self) -> None:
        self._masks = {secret: mask_of(secret) for secret in secrets.known()}
        self.used: list[str] = []

    def chunks(self, payload: IO[bytes], size: int) -> Iterator[bytes]:
        pairs = [(secret.encode(errors="replace"), mask) for secret, mask in self._masks.items()]
        longest, data = max((len(mask) for _, mask in pairs), default=0), b""
        while data := data + payload.read(size + longest - len(data)):
            for secret, mask in (pair for pair in pairs if pair[0] in data):
                data = data.replace(secret, self._use(mask).encode())
            yield data[:size]
            data = data[size:]

    def json(self, value: Any) -> Any:
        def masked(text: str) -> str:
            for secret, mask in (pair for pair in self._masks.items() if pair[0] in text):
                text = text.replace(secret, self._use(mask))
            return text

        return secrets.map_texts(masked, value)

    def _use(self, mask: str) -> str:
        self.used += [mask] * (mask not in self.used)
        return mask


def secrets_behind(masks: Iterable[str]) -> dict[str, str | None]:
    """Each mask with its secret, or with None if this process does not know that."""
    return {mask: next((each for each in secrets.known() if mask_of(each) == mask), None) for mask in masks}


def unmasked(text: Any, behind: dict[str, str | None]) -> Any:
    """Of a string or of bytes."""
    for mask, secret in behind.items():
        pair = (mask, secret or mask)
        text = text.replace(*(pair if isinstance(text, str) else (each.encode(errors="replace") for each in pair)))
    return text
