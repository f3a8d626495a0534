"""How a resumable loop saves PyTorch's objects, and puts them back in place."""

from __future__ import annotations

from typing import Any

import torch

from colabguard.resume import signatures
from colabguard.state.adapters import Adapters, Restorer
from colabguard.state.memory import Span


def adapt(adapters: Adapters) -> None:
    restorers = adapters.restorers
    restorers[torch.nn.Module] = Restorer(_get_module, _put_module, signatures.of_model, _bytes)
    restorers[torch.Tensor] = Restorer(_get_tensor, _put_tensor, _layout, lambda tensor: tensor.nbytes)
    restorers[torch.Generator] = Restorer(torch.Generator.get_state, torch.Generator.set_state)
    restorers[torch.optim.Optimizer] = Restorer(
        lambda optimizer: optimizer.state_dict(),
        lambda optimizer, state: optimizer.load_state_dict(state),
        lambda optimizer: [signatures.of({**each, "params": len(each["params"])}) for each in optimizer.param_groups],
    )


def _get_module(module: Any) -> Any:
    """With its gradients, which a loop may be accumulating."""
    return module.state_dict(), [each.grad for each in module.parameters()], [m.training for m in module.modules()]


def _put_module(module: Any, state: Any) -> None:
    module.load_state_dict(state[0])
    for weight, gradient in zip(module.parameters(), state[1], strict=False):
        weight.grad = gradient
    for each, training in zip(module.modules(), state[2], strict=False):
        each.training = training


def _bytes(module: Any) -> int:
    return 4 * sum(each.nbytes for each in module.parameters() if not torch.nn.parameter.is_lazy(each))


def _raw(tensor: Any) -> Any:
    """Its memory where that is one block, which is read straight back: a dataset would not fit twice."""
    plain = tensor.device.type == "cpu" and not tensor.is_sparse and tensor.is_contiguous()
    return Span(tensor, tensor.data_ptr(), tensor.nbytes) if plain else tensor.detach()


def _layout(tensor: Any) -> Any:
    return tuple(tensor.shape), str(tensor.dtype), torch.is_tensor(_raw(tensor))


def _get_tensor(tensor: Any) -> Any:
    return _raw(tensor), tensor.grad if tensor.is_leaf else None


def _put_tensor(tensor: Any, state: Any) -> None:
    if not torch.is_tensor(state[0]):
        state[0].copy_to(_raw(tensor))
    elif 0 not in tensor.stride() or not tensor.numel():  # an expanded view cannot be written, nor have changed
        tensor.data.copy_(state[0])
    if tensor.is_leaf:
        tensor.grad = state[1]
