"""tf.io.gfile opens files in C++, out of sight of the hooks on open()."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

from tensorflow.python.lib.io.file_io import FileIO

from colabguard.knobs.configs import ledger
from colabguard.knobs.configs.document import load
from colabguard.knobs.configs.ledger import config_path
from colabguard.probe import Probe

_NAME = "_FileIO__name"


def instrument(probe: Probe) -> None:
    before: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # what each file being written held

    def read(original: Callable[[Any], None], file: Any) -> None:
        if file._read_buf or file._write_check_passed:
            return original(file)
        name = file.name
        setattr(file, _NAME, ledger.redirect(name, probe))
        try:
            return original(file)
        finally:
            setattr(file, _NAME, name)

    def write(original: Callable[[Any], None], file: Any) -> None:
        if not file._writable_file and (path := config_path(file.name)):
            before[file] = load(path, probe.plan.batch_name)
        original(file)

    def close(original: Callable[[Any], None], file: Any) -> None:
        original(file)
        if file in before:
            ledger.written(file.name, probe, before.pop(file))

    def size(original: Callable[[Any], int], file: Any) -> int:
        """read() asks for exactly this many bytes."""
        copy = ledger.redirect(file.name, probe) if file._read_buf and not file._write_check_passed else file.name
        return original(file) if copy is file.name else os.path.getsize(copy)

    probe.wrap(FileIO, "_preread_check", read)
    probe.wrap(FileIO, "_prewrite_check", write)
    probe.wrap(FileIO, "size", size)
    probe.wrap(FileIO, "close", close)
