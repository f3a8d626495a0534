"""Random programs of file operations. Each operation depends only on its seed and on the files that it finds."""

import mmap
import os
import random
import shutil
import subprocess
from pathlib import Path

NAMES = "abcde"


def populate(seed):
    for number in range(12):
        operate(random.Random(f"{seed} start {number}"), (write, write, large, folder))


def program(seed, first, last, kinds=None):
    for number in range(first, last):
        operate(random.Random(f"{seed} {number}"), kinds or IN_PYTHON)


def operate(draw, kinds):
    """An operation that the system refuses is part of the program too."""
    found = sorted(Path().rglob("*"))
    files, folders = (
        [p for p in found if p.is_file()],
        [Path(), *(p for p in found if p.is_dir() and not p.is_symlink())],
    )
    old = draw.choice(files) if files else Path("none")
    new = draw.choice(folders) / draw.choice(NAMES)
    try:
        draw.choice(kinds)(old, new, draw.choice(folders[1:] or [Path("none")]), draw.randbytes(draw.randrange(1, 40)))
    except (OSError, ValueError, RecursionError):
        return


def write(old, new, place, data):
    new.write_bytes(data)


def large(old, new, place, data):
    with open(new, "wb") as file:
        file.write(data * (2**20 // len(data) + 1))


def overwrite(old, new, place, data):
    with open(old, "w") as file:
        file.write(data.hex())


def append(old, new, place, data):
    with open(old if data[0] % 2 else new, "ab") as file:
        file.write(data)


def edit(old, new, place, data):
    with open(old, "r+b") as file:
        file.seek(data[0] % 8)
        file.write(data)


def through_a_map(old, new, place, data):
    with open(old, "r+b") as file:
        mapped = mmap.mmap(file.fileno(), 0)
    with mapped:
        mapped[0] = (mapped[0] + 1) % 256


def by_descriptor(old, new, place, data):
    descriptor = os.open(new, os.O_WRONLY | os.O_CREAT | (os.O_TRUNC, os.O_APPEND, 0)[data[0] % 3])
    os.write(descriptor, data)
    os.close(descriptor)


def truncate(old, new, place, data):
    os.truncate(old, data[0] % 8)


def remove(old, new, place, data):
    old.unlink()


def rename(old, new, place, data):
    os.replace(old, new)


def replace_carefully(old, new, place, data):
    Path(f"{old}.draft").write_bytes(data)
    os.replace(old, f"{old}.bak")
    os.replace(f"{old}.draft", old)


def copy(old, new, place, data):
    shutil.copy2(old, new)


def link(old, new, place, data):
    os.symlink(os.path.relpath(old, new.parent), new)


def hard_link(old, new, place, data):
    os.link(old, new)


def folder(old, new, place, data):
    os.makedirs(new / NAMES[data[0] % 2])


def move_folder(old, new, place, data):
    os.rename(place, new)


def remove_folder(old, new, place, data):
    shutil.rmtree(place) if data[0] % 2 else os.rmdir(place)


def in_a_shell(old, new, place, data):
    lines = [f"rm -rf {place}", f"mv {old} {new}", f"mkdir -p {new}/x", f"echo {data.hex()} >> {new}"]
    lines += [f"echo {data.hex()} > {old}", f"cp {old} {new}", f"rm -rf {new}; mv {place} {new}", f"rm {old}"]
    subprocess.run(lines[data[0] % len(lines)], shell=True, stderr=subprocess.DEVNULL)


IN_PYTHON = (write, large, overwrite, append, append, edit, through_a_map, by_descriptor, truncate, remove, rename)
IN_PYTHON += (replace_carefully, copy, link, folder, move_folder, remove_folder)
WITH_HARD_LINKS = (*IN_PYTHON, hard_link)
WITH_PROGRAMS = (*IN_PYTHON, *[in_a_shell] * 6)
