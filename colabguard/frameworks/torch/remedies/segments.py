"""Let the card's segments grow, so that its allocator does not strand free memory between its blocks."""

from __future__ import annotations

import ctypes
import os

import torch

from colabguard.probe import Probe
from colabguard.records.remedies import ExpandSegments

_SETTING = "expandable_segments"
_MANAGES_VIRTUAL_MEMORY = 102  # an attribute of the driver's devices


def can_expand() -> bool:
    """True if the driver can let segments grow, and the user has not decided the matter."""
    if any(_SETTING in os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")):
        return False
    driver, answer = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if hasattr(driver, "cuMemAddressReserve"):
        driver.cuDeviceGetAttribute(ctypes.byref(answer), _MANAGES_VIRTUAL_MEMORY, torch.cuda.current_device())
    return bool(answer.value)


def instrument(probe: Probe) -> None:
    configure = (
        getattr(torch._C, "_accelerator_setAllocatorSettings", None) or torch.cuda.memory._set_allocator_settings
    )
    configure(f"{_SETTING}:True")
    probe.on_close(lambda: configure(f"{_SETTING}:False"))
    edit = f"set PYTORCH_CUDA_ALLOC_CONF={_SETTING}:True before importing torch"
    what, reason = "the GPU's segments can grow", "only the tensors' places change"
    probe.changed(probe.plan.of(ExpandSegments)[-1].applied(what, reason, edit))
