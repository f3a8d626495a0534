"""What it costs to be able to take back a cell's files, in a real kernel.

    python benchmarks/many_files.py [--rounds N] [--files N]

Each cell runs unguarded and guarded, in changing order, and each figure is a median with its range. The exit status is
1 if a target is missed.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time

from state import Kernel, judge, spread

SLOWER_TARGET, COPIED_TARGET = 1.5, 1000
FILE_BYTES = 8192  # a small picture
SET_UP = f"""
import numpy as np, os, pathlib, shutil
data = os.urandom({FILE_BYTES})
def write(count, save=lambda file: file.write(data)):
    for number in range(count):
        if not number % 1000:
            os.makedirs(f"data/{{number // 1000}}", exist_ok=True)
        with open(f"data/{{number // 1000}}/{{number}}", "wb") as file:
            save(file)
def copied(before):
    vaults = pathlib.Path(os.environ["TMPDIR"]).glob("colabguard-*/files/vault/*")
    return sum(path.stat().st_size for path in vaults if path.stat().st_ino not in before)
"""
# name -> whether the files are there before it, and the cell
CELLS = {
    "writing": (False, "write(count)"),
    "writing with np.save": (False, "write(count, lambda file: np.save(file, np.ones(1024)))"),
    "overwriting": (True, "write(count)"),
    "removing": (True, "shutil.rmtree('data')"),
}
FAILS = "batch_size = 64\nwrite(count)\nif batch_size > 40: raise RuntimeError('CUDA out of memory')"


def seconds(kernel: Kernel, count: int, filled: bool, cell: str, guarded: bool) -> float:
    kernel.reset()
    kernel.ok(f"{SET_UP}\ncount = {count}\nwrite(count * {filled})")
    os.sync()
    began = time.perf_counter()
    kernel.guard(cell) if guarded else kernel.ok(cell)
    taken = time.perf_counter() - began
    kernel.ok("shutil.rmtree('data', ignore_errors=True)")
    return taken


def files_copied(kernel: Kernel, count: int, cell: str) -> float:
    kernel.reset()
    kernel.ok(
        f"{SET_UP}\ncount = {count}\nwrite(count)\nold = {{p.stat().st_ino for p in pathlib.Path().glob('*/*/*')}}"
    )
    kernel.guard(f"{cell}\nsize = copied(old)")
    kernel.ok("shutil.rmtree('data', ignore_errors=True)")
    return kernel.value("size") / FILE_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--files", type=int, default=100_000)
    arguments = parser.parse_args()
    met = []
    with tempfile.TemporaryDirectory() as root:
        kernel = Kernel(root)
        try:
            kernel.guard("pass")
            for name, (filled, cell) in CELLS.items():
                count = arguments.files // (10 if filled else 1)  # the disk flushes each file that is overwritten
                orders = [(True, False)[:: (-1) ** number] for number in range(arguments.rounds)]
                pairs = [{each: seconds(kernel, count, filled, cell, each) for each in order} for order in orders]
                what = f"{name} {count:,} files"
                met.append(judge(f"{what}, against unguarded", [p[True] / p[False] for p in pairs], SLOWER_TARGET, ""))
                print(
                    f"{'  added for each file':58}{spread([1e6 * (p[True] - p[False]) / count for p in pairs], ' µs')}"
                )
                if filled:
                    met.append(judge("  files copied", [files_copied(kernel, count, cell)], COPIED_TARGET, ""))
            rescue, plain = (seconds(kernel, count, False, *each) for each in ((FAILS, True), ("write(count)", False)))
            print(f"{f'a rescue after writing {count:,} files':58}{rescue / plain:.1f} times one writing")
        finally:
            kernel.close()
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
