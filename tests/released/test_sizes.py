"""Sizes that the release remembered are used from the first attempt."""

import importlib.util
import json

import pytest
from released.programs import RESCUES
from released.stored_files import STORED, WORK, command_file, machine_key, versions


@pytest.mark.parametrize("name", RESCUES)
def test_one_attempt_gives_what_the_rescue_gave(new_kernel, name):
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

    run = program.guard(kernel)
    assert [each["cause"] for each in run["attempts"]] == [None], run["notes"]
    assert program.result(kernel) == about["result"]
    assert any("found last time" in note for note in run["notes"])
