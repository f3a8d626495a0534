"""The LoRA example runs as it is saved, on the real distilgpt2."""

import ast
import os
import re
import runpy
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_the_fine_tune_is_rescued_and_then_generates_text(monkeypatch):
    if card := os.environ.get("CARD_DIR"):
        monkeypatch.setenv("CARD_DIR", tempfile.mkdtemp(prefix="card", dir=card))
    text = runpy.run_path(str(ROOT / "scripts/run_notebook.py"))["run"](ROOT / "examples/lora_on_gpu.ipynb")
    assert "ran out of GPU memory" in text and re.search(r"A step needs .*activations", text), text
    assert "8 steps of 16 samples" in text
    losses = ast.literal_eval(re.search(r"losses: (.*)", text)[1])
    assert losses[-1] < losses[0] / 2 and "wind" in re.search(r"generated: (.*)", text)[1], text
