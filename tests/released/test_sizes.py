"""Sizes that the release remembered are used from the first attempt."""

import importlib.util
import json

import pytest
from released.programs import RESCUES
from released.stored_files import STORED, WORK, command_file, machine_key, versions


def with_stored_sizes(new_kernel, name):
    """A kernel that is ready to run the program, with what the release remembered of it."""
    program = RESCUES[name]
    if not all(map(importlib.util.find_spec, program.needs)):
        pytest.skip(f"needs {' and '.join(program.needs)}")
    about = json.loads((STORED / name / "about.json").read_text())
    kernel = new_kernel()
    # The key of a cell that reads a function holds that function's bytecode.
    if "def " in program.set_up and about["versions"]["python"] != versions(program)["python"]:
        pytest.skip(f"the key was made with Python {about['versions']['python']}")
    kernel.guard("pass")
    runtime = kernel.last_run()["runtime"]
    program.prepare(kernel)

    # An entry is for one machine, and a command's is for one directory too. These are made to be ours.
    (stored,) = (STORED / name).glob("home/sizes/*")
    data = json.loads(stored.read_text().replace(WORK, str(kernel.cwd)))
    data["machines"] = {machine_key(runtime): entry for entry in data["machines"].values()}
    file = command_file(program.command, kernel.cwd, kernel.cwd / "train.py") if program.command else stored.name
    (kernel.root / "home/sizes").mkdir()
    (kernel.root / "home/sizes" / file).write_text(json.dumps(data))
    return kernel, program, about["result"]


@pytest.mark.parametrize("name", [name for name in RESCUES if name != "unsplittable"])
def test_one_attempt_gives_what_the_rescue_gave(new_kernel, name):
    kernel, program, result = with_stored_sizes(new_kernel, name)
    run = program.guard(kernel, "--lower-batch" * (name in ("keras_steps", "trainer")))
    assert [each["cause"] for each in run["attempts"]] == [None], run["notes"]
    assert program.result(kernel) == result
    assert any("found last time" in note for note in run["notes"])


def test_a_batch_that_was_lowered_in_spite_of_keep_batch_is_no_longer(new_kernel):
    kernel, program, _ = with_stored_sizes(new_kernel, "unsplittable")
    run = program.guard(kernel, fails=True)
    assert not any(each["changes"] for each in run["attempts"]) and "--keep-batch allows no lower" in run["notes"][-1]
