"""The example notebooks run as they are saved. CI runs the quickstart from a built wheel."""

import importlib.util
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="needs the examples' packages")


def run(name):
    return runpy.run_path(str(ROOT / "scripts/run_notebook.py"))["run"](ROOT / "examples" / name)


def test_a_script_and_its_config():
    text = run("script_and_config.ipynb")
    assert "Nothing was run" in text and "1500 -> " in text and "epoch 2/2" in text
    assert "batch_size = 1500  ; sized" in text


def test_the_same_result_and_no_epoch_twice():
    text = run("same_result.ipynb")
    assert [line[-1] for line in text.splitlines() if line.startswith("finished epoch")] == list("1234")
    assert "equivalent" in text and "after 2 iterations" in text


def test_the_readme_and_the_guide_run_as_they_stand(new_kernel):
    kernel, runs = new_kernel(), []
    text = (ROOT / "README.md").read_text() + (ROOT / "docs/guide.md").read_text()
    for fails, cell in re.findall(r"(<!-- fails -->\n)?```python\n(.*?)```", text, re.DOTALL):
        reply = kernel.run(cell.replace("%pip install -q git+URL\n", ""))
        assert not reply.died and bool(reply.error) == bool(fails), reply.text
        runs += [kernel.last_run()] if cell.startswith("%%guard") else []
    first, _, crashed, stuck, disconnected, same, faster, script = runs
    shown = re.search(r"```\n(Finished.*?)```", text, re.DOTALL)[1]
    assert [line.split()[:1] for line in shown.splitlines()] == [
        line.split()[:1] for line in first["report"].splitlines()
    ]
    assert [[each["cause"] for each in run["attempts"]] for run in (crashed, stuck)] == [["host_oom"], ["stalled"]]
    assert "run_cell_magic" not in stuck["report"]
    assert "not mounted" in disconnected["report"]
    outcomes = [(run["attempts"][0]["cause"], run["fidelity"]) for run in (first, same, faster)]
    assert outcomes == [("host_oom", "equivalent")] * 2 + [("host_oom", "changed")]
    assert script["attempts"][-1]["changes"][0]["name"] == "--batch-size"
