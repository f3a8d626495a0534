"""A forward pass with no noise and no batch statistics, so that the whole and its parts can be compared."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_NOISE = {"rand", "rand_like", "randn", "randn_like", "normal_", "uniform_", "exponential_"}
_CHOICES = {"bernoulli", "bernoulli_", "randint", "randint_like", "random_"}
_DROPOUT_AT = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class Deterministic(TorchFunctionMode):
    """model.eval() would also hide what a model does only in training, such as mixing its samples."""

    def __init__(self) -> None:
        super().__init__()
        self.drops = False  # it left out a dropout that would have acted
        self.normalises = False  # by the statistics of the batch
        self.running: set[int] = set()  # the buffers that such layers update
        self.ignored: set[int] = set()  # labels that a loss leaves out
        self.class_weights: torch.Tensor | None = None
        self.divisors: list[float] = []  # what each mean over labels was divided by

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name.rstrip("_123d").endswith("dropout") and name != "native_dropout" and args:
            rate, training = [*args[1:], kwargs.get("p"), kwargs.get("training", True)][:2]
            self.drops |= bool(rate and training)
            return args[0]
        if name in _DROPOUT_AT:
            at = _DROPOUT_AT[name]
            self.drops |= bool(
                (args[at] if len(args) > at else kwargs.get("dropout_p")) and kwargs.get("training", True)
            )
            args = (*args[:at], 0.0, *args[at + 1 :]) if len(args) > at else args
            kwargs.update({"dropout_p": 0.0} if "dropout_p" in kwargs else {})
        elif name in _RECURRENT:
            self.drops |= any(isinstance(rate, float) and rate and on for rate, on in itertools.pairwise(args))
            args = tuple(0.0 if isinstance(arg, float) else arg for arg in args)
        elif func is torch.nn.functional.batch_norm:
            return self._normalise(func, _named(func, args, kwargs))
        elif func in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss):
            self._count(_named(func, args, kwargs))
        elif name == "normal" and any(map(torch.is_tensor, args[:2])) and len(args) == 2:
            return args[0] + 0.5 * args[1]
        result = func(*args, **kwargs)
        if name in _NOISE or name in _CHOICES or name == "normal":
            result.detach().fill_(1 if name in _CHOICES else 0.5)
            if name.startswith("randint"):
                bounds = [arg for arg in args if isinstance(arg, int)]
                result.fill_(bounds[0] if len(bounds) > 1 else kwargs.get("low", 0))
        elif name == "randperm":  # by chance, a few samples could stay where they are
            result.copy_(result.sort().values.flip(0))
        return result

    def _normalise(self, func: Callable[..., Any], call: dict[str, Any]) -> Any:
        if call["training"]:
            self.normalises = True
            self.running.add(id(call["running_mean"]))
            call["training"] = False
            if call["running_mean"] is None:
                like = call["input"] if call["weight"] is None else call["weight"]
                call["running_mean"] = like.new_zeros(call["input"].shape[1])
                call["running_var"] = like.new_ones(call["input"].shape[1])
        return func(**call)

    def _count(self, call: dict[str, Any]) -> None:
        target, weight = call["target"], call["weight"]
        if target.is_floating_point():
            return
        self.ignored.add(call["ignore_index"])
        self.class_weights = self.class_weights if weight is None else weight.detach()
        if call["reduction"] == "mean":
            kept = target[target != call["ignore_index"]]
            self.divisors.append(float(kept.numel() if weight is None else weight[kept].sum()))


def _named(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    call = inspect.signature(func).bind(*args, **kwargs)
    call.apply_defaults()
    return dict(call.arguments)
