"""PyTorch's state on a GPU, and the accelerators whose state cannot leave the kernel."""

from __future__ import annotations

import sys
from typing import Any

import torch

from colabguard.state.memory import DeviceSpan


class StorageSpan(DeviceSpan):
    """A storage on a device. Shrinking it to nothing frees the memory and keeps every tensor that views it."""

    owner: Any

    def read(self, start: int, size: int) -> Any:
        data = bytearray(size)
        torch.frombuffer(data, dtype=torch.uint8).copy_(self._bytes(start, size))
        return data

    def write(self, start: int, data: Any) -> None:
        self._bytes(start, len(data)).copy_(torch.frombuffer(data, dtype=torch.uint8))

    def release(self) -> None:
        if self.owner.resizable():
            self.owner.resize_(0)

    def reallocate(self) -> None:
        if self.owner.nbytes() != self.size:
            self.owner.resize_(self.size)

    def _bytes(self, start: int, size: int) -> Any:
        return torch.empty(0, dtype=torch.uint8, device=self.owner.device).set_(self.owner, start, (size,))


def trim() -> int:
    """Give cached GPU memory back to the driver. Returns what this process still holds."""
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.empty_cache()
    return sum(torch.cuda.memory_reserved(device) for device in range(torch.cuda.device_count()))


def random_states() -> list[bytes] | int:
    """Before CUDA starts there is only the seed that it will get."""
    if not torch.cuda.is_initialized():
        return int(torch.initial_seed())
    return [bytes(state.tolist()) for state in torch.cuda.get_rng_state_all()]


def put_random_states(states: list[bytes] | int) -> None:
    # Both calls wait until CUDA starts, so neither starts it.
    if isinstance(states, int):
        torch.cuda.manual_seed_all(states)
    else:
        torch.cuda.set_rng_state_all([torch.tensor(list(state), dtype=torch.uint8, device="cpu") for state in states])


def fork_hazard() -> str | None:
    return "CUDA has started" if torch.cuda.is_initialized() else None


def kernel_bound() -> str | None:
    if (xla := sys.modules.get("torch_xla")) and xla._XLAC._xla_runtime_is_initialized():
        return "the kernel holds the TPU"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "the kernel belongs to a torch.distributed group"
    return None
