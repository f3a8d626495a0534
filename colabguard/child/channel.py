"""Calls from the cell's process to the kernel: pickles on a socket, each answered before the next."""

from __future__ import annotations

import io
import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

import cloudpickle

_LENGTH = struct.Struct("<Q")


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._buffer = bytearray()
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def send(self, message: Any) -> None:
        data = cloudpickle.dumps(message)
        self.connection.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> list[bytes]:
        """The pickles that one read completes. It never waits for the rest of one, whose sender may be dead."""
        data = self.connection.recv(2**20)
        if not data:
            raise EOFError
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(bytes(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages

    def call(self, name: str, *arguments: Any) -> Any:
        """Have the kernel do something. Once the cell is over, and in a forked worker, nothing happens."""
        if os.getpid() != self._pid:
            return None
        with self._lock:
            try:
                self.send((name, arguments))
                while not (replies := self.receive()):
                    pass
            except (OSError, EOFError):
                return None
        failed, value = pickle.loads(replies[0])
        if failed:
            raise value
        return value


class Upload(io.BytesIO):
    """A file whose bytes the kernel holds. Only its position is kept here."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def write(self, data: Any) -> int:
        self._call("upload", self.tell(), bytes(data))
        self.seek(len(data), os.SEEK_CUR)
        return len(data)
