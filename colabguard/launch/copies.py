"""How much of a cell's RAM is a copy of the notebook's, which the cell would not have needed in the kernel."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from colabguard.system.procfs import number, read
from colabguard.watch.meter import Meter


class CopyMeter(Meter):
    """Once the limit is reached, it also reads how much of the inputs the cell has written to, and so copied."""

    def __init__(self, inputs: Path | None = None, **options: Any) -> None:
        """`inputs` is the file that the cell's process maps. Without one, it is a fork of this process."""
        self._inputs, self._is_over = inputs, False
        self.copied = 0
        super().__init__(**options)

    def added(self, pids: Iterable[int], limit: int, changed: bool) -> int:
        ram = super().added(pids, limit, changed)
        self._is_over |= ram >= limit
        return ram

    def measure(self, pids: Iterable[int]) -> int:
        ram = super().measure(pids)
        if self._is_over and self.by_process:  # the watchdog has stopped them for its last readings
            self._is_over = False
            self.copied = self.copied or self._copies()
        return ram

    def _copies(self) -> int:
        if self._inputs is None:  # each page that the fork has copied is the kernel's alone again
            return 1024 * (number(read("/proc/self/smaps_rollup"), b"Private_Dirty:") or 0)
        written = re.compile(re.escape(os.fsencode(self._inputs)) + rb"\n(?:\w+: .*\n)*?Anonymous: +(\d+)")
        return 1024 * max(sum(map(int, written.findall(read(f"/proc/{pid}/smaps")))) for pid in self.by_process)
