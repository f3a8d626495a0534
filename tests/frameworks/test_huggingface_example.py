"""The fine-tuning example runs as it is saved, on the real distilgpt2."""

import ast
import importlib.util
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs transformers and peft")
def test_the_fine_tune_is_rescued_with_its_effective_batch():
    text = runpy.run_path(str(ROOT / "scripts/run_notebook.py"))["run"](ROOT / "examples/finetune.ipynb")
    assert "ran out of RAM" in text and "the effective batch stays 32" in text, text
    assert "2 steps of 32 samples" in text
    first, second = ast.literal_eval(re.search(r"losses: (.*)", text)[1])
    assert second < first
