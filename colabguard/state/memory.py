"""Raw memory of arrays and tensors. It travels beside the pickle and is compared by hash.

Sharing is told from addresses, so views, `torch.from_numpy` and `.numpy()` need no cases of their own.
"""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

CHUNK = 4 * 2**20  # the unit of hashing, and so of what is sent again
PAGE = 4096


def memory_at(address: int, size: int, owner: object = None) -> memoryview:
    """A writable view of this process's memory that keeps `owner` alive."""
    if not size:
        return memoryview(bytearray())
    # One type for all sizes: ctypes never frees the array types that it makes.
    window = _Window.from_address(address)
    window.owner = owner
    return memoryview(window).cast("B")[:size]


class _Window(ctypes.c_char * 2**47):  # type: ignore[misc]
    pass


@dataclass(eq=False)
class Span:
    """The bytes that an array or a storage covers. A reducer puts one in its arguments, and gets `Bytes` back."""

    owner: object
    address: int
    size: int
    writable: bool = True
    on_host = True

    def read(self, start: int, size: int) -> Any:
        return memory_at(self.address + start, size)

    def write(self, start: int, data: Any) -> None:
        memory_at(self.address + start, len(data))[:] = data

    def chunks(self) -> Iterator[tuple[int, Any]]:
        for start in range(0, self.size, CHUNK):
            yield start, self.read(start, min(CHUNK, self.size - start))

    def hashes(self) -> list[int]:
        if 0 < self.size <= CHUNK:  # most are small, and there may be very many
            return [xxhash.xxh3_64_intdigest(self.read(0, self.size))]
        return [xxhash.xxh3_64_intdigest(chunk) for _, chunk in self.chunks()]


def span_of_buffer(buffer: pickle.PickleBuffer) -> Span | None:
    """The memory that an object hands to pickle, as Arrow's do. None if it is small, or not in one piece."""
    with memoryview(buffer) as view:
        if view.nbytes < PAGE or not view.c_contiguous:
            return None
        fields = (ctypes.c_void_p * 16)()  # a Py_buffer, which begins with the address
        ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), fields, 0)
        address = fields[0] or 0
        ctypes.pythonapi.PyBuffer_Release(fields)
        return Span(view.obj, address, view.nbytes, not view.readonly)


class DeviceSpan(Span):
    """Memory on an accelerator, which the kernel gives up while a cell's process needs it."""

    on_host = False

    def release(self) -> None:
        raise NotImplementedError

    def is_used(self) -> bool:
        """False once no tensor views it."""
        raise NotImplementedError

    def take_back(self, data: Bytes) -> None:
        """Undo `release`, if it happened. `data` is what the memory held."""
        raise NotImplementedError


class Excerpt(Span):
    """Part of another span, to be sent even though the other side has that memory."""

    def __init__(self, whole: Span, start: int, size: int) -> None:
        super().__init__(whole, whole.address + start, size)
        self.on_host = False  # so that it merges with nothing
        self._whole, self._start = whole, start

    def read(self, start: int, size: int) -> Any:
        return self._whole.read(self._start + start, size)


@dataclass
class Segment:
    """Spans that overlap, as one. `members` are their positions in the list given; the first starts the segment."""

    span: Span
    members: list[int] = field(default_factory=list)


def merge(spans: Sequence[Span]) -> list[Segment]:
    """Group overlapping spans, in an order that does not depend on their addresses."""
    segments = [Segment(span, [number]) for number, span in enumerate(spans) if not (span.on_host and span.size)]
    host = sorted((span.address, number) for number, span in enumerate(spans) if span.on_host and span.size)
    end = 0
    for address, number in host:
        span = spans[number]
        if address >= end:
            segments.append(Segment(Span(span.owner, address, 0, False)))
        whole = segments[-1].span
        end = max(end, address + span.size)
        whole.size = end - whole.address
        whole.writable |= span.writable
        segments[-1].members.append(number)
    return sorted(segments, key=lambda segment: min(segment.members))


class Bytes:
    """A span on arrival. If `shared` is set, build on that buffer; else allocate and call `copy_to`."""

    size: int
    shared: memoryview | None = None

    def copy_to(self, target: Span, start: int = 0) -> None:
        assert self.shared is not None
        target.write(start, self.shared)


class Existing(Bytes):
    """Memory that this side has already."""

    def __init__(self, anchor: Span, offset: int, size: int) -> None:
        self.size = size
        self.shared = memory_at(anchor.address + offset, size, anchor.owner)
