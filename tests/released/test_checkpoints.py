"""Checkpoints that the releases wrote are gone on from."""

import importlib.util
import json
import pickletools
import shutil

import pytest
from released.kinds import KINDS
from released.programs import CHECKPOINTS
from released.stored_files import RELEASES, relocated, versions

from colabguard.state.archive import Archive

OPTIONS = "--checkpoint-every 0 --checkpoint-dir drive"
PROGRAMS = CHECKPOINTS | KINDS


def prepared(name, kernel):
    program = PROGRAMS[name]
    if not all(map(importlib.util.find_spec, program.needs)):
        pytest.skip(f"needs {' and '.join(program.needs)}")
    program.prepare(kernel)
    return program


def go_on(release, name, kernel, options, change="pass"):
    program, stored = prepared(name, kernel), RELEASES[release] / name
    kernel.ok(change)
    shutil.copytree(stored / "drive", kernel.cwd / "drive")
    path = kernel.value("__import__('sys').path")
    for file in kernel.cwd.glob("drive/*/*"):
        file.write_bytes(relocated(file.read_bytes(), str(kernel.cwd), path))
    run = program.guard(kernel, options)
    # A checkpoint holds digests of pickles, which another Python or library may make otherwise. The release too
    # then starts again.
    written_with = json.loads((stored / "about.json").read_text())["versions"]
    if written_with != versions(program) and not run["attempts"][0]["resumed"]:
        pytest.skip(f"the checkpoint was written with {written_with}")
    return run


def visits(kernel):
    return (kernel.cwd / "visits").read_text().split()


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "cell_with_a_lowered_size"])
def test_the_finished_steps_are_not_redone_and_the_result_is_that_of_an_unbroken_run(new_kernel, name):
    # A kernel for each program: what an earlier one imported would decide how the cell starts, and the releases'
    # digests and file names depend on that.
    kernel, program, results = new_kernel(), PROGRAMS[name], []
    for release in RELEASES:
        kernel.reset()
        run = go_on(release, name, kernel, OPTIONS)
        assert visits(kernel) == ["3", "4"], (release, run["notes"])
        assert not list((kernel.cwd / "drive").iterdir())
        results.append(program.result(kernel))
    program.prepare(kernel)
    program.run_unguarded(kernel)
    for resumed in results:
        assert resumed == pytest.approx(program.result(kernel), rel=1e-4)  # another processor rounds differently


@pytest.mark.parametrize("release", RELEASES)
def test_a_cell_goes_on_with_the_size_that_its_checkpoint_was_made_with(kernel, start, release):
    run = go_on(release, "cell_with_a_lowered_size", kernel, f"{OPTIONS} --start {start}")
    (attempt,) = run["attempts"]
    assert (visits(kernel), kernel.value("result")) == (["3", "4"], [32] * 5)
    assert [(each["name"], each["old"], each["new"]) for each in attempt["changes"]] == [("batch_size", 64, 32)]


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("notebook_definitions", "slotted.count = 1", "other inputs (`slotted`)"),
        ("resumable_over_a_loader", "loader.dataset.names += 'c'", "other data"),
    ],
)
def test_other_inputs_are_still_told_apart(new_kernel, name, change, reason):
    kernel = new_kernel()
    for release in RELEASES:
        kernel.reset()
        run = go_on(release, name, kernel, OPTIONS, change)
        assert len(visits(kernel)) == 5 and reason in " ".join(run["notes"])


@pytest.mark.parametrize("name", ["standard_library", "notebook_definitions", "arrays_and_tables", "torch_objects"])
def test_this_release_names_none_of_its_modules_and_goes_on_in_another_kernel(kernel, new_kernel, name):
    (kernel.cwd / "stop").touch()
    prepared(name, kernel).guard(kernel, f"{OPTIONS} --start spawn", fails=True)
    for path in kernel.cwd.glob("drive/*/*.checkpoint"):
        assert not [each for each in strings(path) if each.startswith("colabguard.")]
    other = new_kernel()
    shutil.copytree(kernel.cwd / "drive", other.cwd / "drive")
    run = prepared(name, other).guard(other, f"{OPTIONS} --start spawn")
    assert visits(other) == ["3", "4"], run["notes"]


def strings(path):
    """Of the pickles that follow one another in a checkpoint, up to its index."""
    checkpoint = Archive(path)
    payload = checkpoint.payload()
    while payload.peek(1)[:1] == b"\x80":
        yield from (value for _, value, _ in pickletools.genops(payload) if type(value) is str)
