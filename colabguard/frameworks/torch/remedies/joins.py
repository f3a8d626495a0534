"""How the results of the parts make the result of the whole batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colabguard.frameworks.torch.batches import RESULTS, Batch, Unsplittable, is_plain
from colabguard.frameworks.torch.remedies.determinism import Deterministic


@dataclass(frozen=True, eq=False)
class Mean:
    """A mean over the batch in which each sample counts so much, such as its number of labels."""

    counts: torch.Tensor

    def totals(self, groups: Sequence[Sequence[int]]) -> list[float]:
        return [float(self.counts[list(group)].sum()) for group in groups]

    def weights(self, groups: Sequence[Sequence[int]]) -> list[float]:
        return shares(self.totals(groups))


SAME, SUM = "same", "sum"
INTERLEAVED = "interleaved"  # the rows are a flattened [position, sample], as a recurrent language model returns
Rule = int | str | Mean  # a number is the axis to concatenate along


def shares(totals: Sequence[float]) -> list[float]:
    whole = sum(totals)
    return [total / whole if whole else 1 / len(totals) for total in totals]


def join(results: Sequence[Any], rules: Sequence[Rule], groups: Sequence[Sequence[int]]) -> Any:
    columns = zip(*map(RESULTS.leaves, results), strict=True)
    joined = [apply(rule, column, groups) for rule, column in zip(rules, columns, strict=True)]
    return RESULTS.rebuild(results[0], iter(joined))


def apply(rule: Rule, parts: Sequence[Any], groups: Sequence[Sequence[int]]) -> Any:
    if isinstance(rule, int):
        return torch.cat(list(parts), rule)
    if rule == SAME:
        return parts[0]
    if rule == INTERLEAVED:
        grids = [part.unflatten(0, (-1, len(group))) for part, group in zip(parts, groups, strict=True)]
        return torch.cat(grids, 1).flatten(0, 1)
    weights = rule.weights(groups) if isinstance(rule, Mean) else [1] * len(parts)
    if not torch.is_tensor(parts[0]):
        return sum(weight * part for weight, part in zip(weights, parts, strict=True) if weight)
    wide = torch.promote_types(parts[0].dtype, torch.float32) if parts[0].is_floating_point() else parts[0].dtype
    # A part with no labels has a loss of NaN, which a weight of 0 would not remove.
    terms = [weight * part.to(wide) for weight, part in zip(weights, parts, strict=True) if weight]
    return torch.stack(terms).sum(0).to(parts[0].dtype)


def by_shape(whole: Any, parts: Sequence[Any]) -> Rule | None:
    """The rule that the shapes call for, or None where the result is a reduction of some kind."""
    if not torch.is_tensor(whole):
        if all(part is whole for part in parts) or (is_plain(whole) and all(part == whole for part in parts)):
            return SAME
        if isinstance(whole, (int, float)):
            return None
        raise Unsplittable(f"it returns a {type(whole).__name__}, which cannot be joined from parts")
    if all(torch.is_tensor(part) and part.dim() == whole.dim() for part in parts):
        axes = [axis for axis in range(whole.dim()) if any(part.shape[axis] != whole.shape[axis] for part in parts)]
        if not axes:
            return None
        if len(axes) == 1 and sum(part.shape[axes[0]] for part in parts) == whole.shape[axes[0]]:
            return axes[0]
    raise Unsplittable("the shape of its result depends on the whole batch")


def error(whole: Any, joined: Any) -> float:
    """The relative distance. NaN and infinity must be in the same places."""
    a, b = (torch.as_tensor(each).detach() for each in (whole, joined))
    if a.dim() == 0 or not (a.is_floating_point() or a.is_complex()):
        a, b = a.cpu().double(), b.cpu().double()
    elif a.element_size() < 4:
        a, b = a.float(), b.float()
    if not torch.equal(a.isfinite(), b.isfinite()):
        return math.inf
    a, b = (each.nan_to_num(0, 0, 0) for each in (a, b))
    return float((a - b).norm()) / max(float(a.norm()), 1e-12)


def reductions(batch: Batch, seen: Deterministic) -> list[Rule]:
    """The ways in which a model might reduce this batch to a number, the likeliest first."""
    counts = [
        torch.ones(batch.size),
        *(count for tensor in batch.tensors() for count in _counts(tensor.detach(), seen)),
    ]
    distinct: dict[tuple[float, ...], Mean] = {}
    for count in (count.cpu().double() for count in counts):
        if count.sum() > 0:
            distinct.setdefault(tuple((count / count.sum()).round(decimals=12).tolist()), Mean(count))
    return [*distinct.values(), SUM]


def padding(batch: Batch) -> torch.Tensor:
    """Roughly, how much of each sample is padding."""
    total = torch.zeros(batch.size)
    for tensor in batch.tensors():
        rows = tensor.detach().reshape(batch.size, -1)
        total += ((rows == rows[:, -1:]) | (rows == rows[:, :1]) | rows.isnan()).float().mean(1).cpu()
    return total


def _counts(tensor: torch.Tensor, seen: Deterministic) -> Iterator[torch.Tensor]:
    if tensor.is_complex() or not tensor.numel():
        return
    # A language model predicts each label from the position before it.
    shifted = [tensor[:, 1:], tensor[:, :-1]] if tensor.dim() == 2 and tensor.shape[1] > 1 else []
    for view in [tensor, *shifted]:
        rows = view.reshape(len(view), -1)
        yield from (mask.sum(1) for mask in (rows != 0, rows == 0, rows >= 0, rows.isfinite()))
        if rows.min() >= 0:
            yield rows.sum(1)  # lengths, or a weight for each sample
        if rows.is_floating_point() or rows.dtype == torch.bool:
            continue
        for ignored in sorted({*seen.ignored, int(rows[:, -1].cpu().mode().values)}):
            kept = rows != ignored
            yield kept.sum(1)
            if (weights := seen.class_weights) is not None:
                yield (weights.to(rows.device)[rows.long().clamp(0, len(weights) - 1)] * kept).sum(1)
