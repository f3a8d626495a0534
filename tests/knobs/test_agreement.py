"""After a batch was lowered, the notebook agrees with itself."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

SETUP = """
import torch
from torch.utils.data import DataLoader
def read(loader, most=40):
    for x in loader:
        if len(x) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
def make(size):
    return DataLoader(range(256), size, shuffle=True), DataLoader(range(128), size)
"""
SIZES = "train_loader.batch_size, test_loader.batch_size"


@pytest.fixture
def notebook(kernel):
    kernel.ok(SETUP)
    return kernel


def test_what_the_cell_never_read_follows(notebook):
    notebook.ok("""
        batch_size, val_batch_size = 64, 64
        train_loader, test_loader = make(batch_size)
        val_loader, settings = DataLoader(range(99), val_batch_size), {"batch_size": batch_size}
        total_steps, mean_loss = 3 * len(train_loader), 10 / len(train_loader)
    """)
    notebook.guard("more = {'test': DataLoader(range(99), batch_size)}")
    reply = notebook.guard("read(train_loader)", "--lower-batch")
    assert notebook.value(f"batch_size, {SIZES}, settings['batch_size'], more['test'].batch_size") == (32,) * 5
    assert notebook.value("total_steps, mean_loss, val_batch_size, val_loader.batch_size") == (24, 2.5, 64, 64)
    assert "To agree with the batch of 32, `batch_size`, `test_loader`" in reply.text


def test_a_setting_of_a_config_moves_alone(notebook):
    notebook.ok("""
        config = {"batch_size": 64, "val_batch_size": 64}
        train_loader, test_loader = make(config["batch_size"])
        val_loader = DataLoader(range(99), config["val_batch_size"])
    """)
    notebook.guard("read(train_loader)", "--lower-batch")
    assert notebook.value(f"*config.values(), {SIZES}, val_loader.batch_size") == (32, 64, 32, 32, 64)


def test_all_goes_back_where_something_cannot_follow(notebook):
    notebook.ok("""
        batch_size = 64
        train_loader, test_loader = make(batch_size)
        hidden = torch.zeros(batch_size, 3)
    """)
    reply = notebook.guard("steps = 256 // batch_size\nread(train_loader)", "--lower-batch")
    assert notebook.value(f"batch_size, {SIZES}, steps") == (64, 64, 64, 4)
    assert "Since `hidden` was made for 64" in reply.text


def test_an_evaluation_leaves_the_training_its_size(notebook):
    notebook.ok("batch_size = 64\ntrain_loader, test_loader = make(batch_size)")
    notebook.guard("read(test_loader)", "--lower-batch")
    assert notebook.causes() == ["gpu_oom", None]
    assert notebook.value(f"batch_size, {SIZES}") == (64, 64, 64)


def test_an_evaluation_that_rounds_down_gets_a_divisor(notebook):
    cell = """
        test_batch_size, rows = 45, []
        for step in range(45 // test_batch_size):
            read([batch := range(step * test_batch_size, (step + 1) * test_batch_size)])
            rows += batch
    """
    notebook.guard(cell, "--lower-batch")
    assert notebook.value("test_batch_size, rows") == (15, list(range(45)))
