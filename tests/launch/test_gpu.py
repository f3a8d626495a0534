"""Tensors on a device. `pytest -m gpu` runs these on CUDA; the rest runs them with host memory standing in for it."""

import importlib.util
import os
import signal

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

SET_UP = """
import os, pathlib, time, torch
from colabguard.frameworks.torch.moving import devices
DEVICE = {device!r}
devices.TYPES.add(DEVICE)
torch.manual_seed(0)
model = torch.nn.Linear(1024, 1024).to(DEVICE)
weight, row = model.weight, model.weight.data[0]
before = weight.detach().cpu().clone()
def held():
    return weight.untyped_storage().nbytes(), torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
"""


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def notebook(device, request):
    kernel = request.getfixturevalue("kernel")
    kernel.ok(SET_UP.format(device=device))
    yield kernel
    kernel.ok("devices.TYPES.discard('cpu')")


def watch_the_kernels_copy(notebook):
    """The kernel itself answers a display, so it can look at its own tensors while the cell runs."""
    notebook.ok("""
        seen = []
        def spy(data, *args, **kwargs):
            if data == {"text/plain": "'look'"}:
                seen.append(held())
                del get_ipython().display_pub.publish
        get_ipython().display_pub.publish = spy
        """)


def test_a_model_is_parked_meanwhile_and_comes_back_changed_on_its_device(notebook, device):
    watch_the_kernels_copy(notebook)
    _, allocated = notebook.value("held()")
    notebook.guard(
        """
        display("look")
        assert model.weight.device.type == DEVICE and torch.equal(model.weight.cpu(), before)
        model(torch.ones(2, 1024, device=DEVICE)).sum().backward()
        model.weight.data += 1
        made = torch.ones(3, device=DEVICE)
        """,
        "--start spawn --no-dashboard",
    )
    ((size, allocated_meanwhile),) = notebook.value("seen")
    assert size == 0 and (device == "cpu" or allocated_meanwhile <= allocated - 4 * 2**20)
    assert notebook.value("model.weight is weight and torch.equal(row.cpu(), before[0] + 1)")
    assert notebook.value("torch.equal(weight.cpu(), before + 1) and bool((weight.grad == 2).all())")
    assert notebook.value("{each.device.type for each in (weight, weight.grad, made)}") == {device}


def test_a_parked_model_comes_back_after_a_kill(notebook, device):
    def kill():
        os.kill(int((notebook.cwd / "pid").read_text()), signal.SIGKILL)

    cell = """
        model.weight.data += 1
        pathlib.Path("pid").write_text(str(os.getpid()))
        pathlib.Path("ready").touch()
        time.sleep(100)
        """
    notebook.guard(cell, "--start spawn --retries 0", fails=True, when={"ready": kill})
    assert notebook.value("weight.device.type") == device
    assert notebook.value("torch.equal(weight.cpu(), before) and torch.equal(row.cpu(), before[0])")


def test_restore_brings_back_the_weights_at_an_out_of_memory_error(notebook, device):
    cell = "model.weight.data += 1\ntorch.empty(2**50, dtype=torch.uint8, device=DEVICE)"
    notebook.guard(cell, "--start spawn --retries 0", fails=True)
    assert notebook.causes() == ["gpu_oom" if device == "cuda" else "host_oom"]
    assert notebook.value("torch.equal(weight.cpu(), before)")
    notebook.ok("__import__('colabguard').last_run().restore()")
    assert notebook.value("weight.device.type == DEVICE and torch.equal(weight.cpu(), before + 1)")


def test_parked_tensors_move_to_the_host_if_the_device_has_filled_up(notebook):
    reply = notebook.ok("""
        from unittest import mock
        from colabguard.state.memory import Existing, Span
        span = devices.StorageSpan(weight.untyped_storage(), weight.data_ptr(), weight.nbytes)
        span.release()
        with mock.patch.object(torch.UntypedStorage, "resize_", side_effect=torch.OutOfMemoryError):
            span.take_back(Existing(Span(before, before.data_ptr(), before.nbytes), 0, before.nbytes))
        """)
    assert "some tensors are now on the CPU" in reply.text
    assert notebook.value("torch.equal(weight, before) and row.data_ptr() == weight.data_ptr() != before.data_ptr()")


@pytest.mark.gpu
def test_a_real_out_of_memory_error_is_rescued(new_kernel):
    kernel = new_kernel()
    kernel.ok(SET_UP.format(device="cuda"))
    kernel.ok("""
        from torch.utils.data import DataLoader
        per_sample = torch.cuda.mem_get_info()[0] // 40
        loader = DataLoader(torch.randn(128, 1024), batch_size=64)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """)
    kernel.guard("""
        for x in loader:
            activations = torch.empty(len(x) * per_sample, dtype=torch.uint8, device="cuda")
            model(x.cuda()).square().mean().backward()
            optimizer.step()
            del activations
        """)
    causes = kernel.causes()
    assert causes[0] == "gpu_oom" and causes[-1] is None
    assert kernel.value("loader.batch_size < 40 and weight.is_cuda and not torch.equal(weight.cpu(), before)")


@pytest.mark.gpu
def test_a_model_that_the_cell_moves_to_the_gpu_stays_there(new_kernel):
    kernel = new_kernel()
    kernel.ok("import torch\nmodel = torch.nn.LSTM(4, 4)\nweight = model.weight_hh_l0")
    kernel.guard("model.cuda()\nx = torch.randn(3, 4, device='cuda')\nout = model(x)[0].detach()")
    assert kernel.value("weight.is_cuda and weight is model.weight_hh_l0 and torch.allclose(model(x)[0], out)")
