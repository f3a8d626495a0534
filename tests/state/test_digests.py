"""A digest tells any two data apart, and is the same for the same data wherever and however it is held."""

import array
import collections
import dataclasses
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from colabguard.resume import aspects
from colabguard.resume.aspects import Aspect
from colabguard.state.digests import Digester

COUNT = 1500


def lib(name):
    return pytest.importorskip(name)


class Private:
    def __init__(self, labels):
        self._labels, self.itself = labels, self

    def __getitem__(self, at):
        raise AssertionError("its code must not run")


@dataclasses.dataclass(slots=True)
class Row:
    label: int


def loader(labels, **options):
    torch = lib("torch")
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(labels)), **options)


KINDS = {
    "list": list,
    "deque": collections.deque,
    "array.array": lambda y: array.array("q", y),
    "bytes": bytes,
    "text": lambda y: "".join(map(str, y)),
    "set of pairs": lambda y: {(str(at), label) for at, label in enumerate(y)},
    "dict": lambda y: dict(enumerate(y)),
    "rows": lambda y: [{"text": "é", "labels": [label]} for label in y],
    "paths": lambda y: [Path(str(label)) for label in y],
    "slots": lambda y: [Row(label) for label in y],
    "private attribute": Private,
    "nested deeply": lambda y: [[[[[[{"a": Private(y)}]]]]]],
    "closure": lambda y: lambda: y,
    "numpy": np.array,
    "numpy scalars": lambda y: list(np.array(y)),
    "strided": lambda y: np.array([y, y]).T[:, 0],
    "objects": lambda y: np.array(list(map(str, y)), object),
    "mask": lambda y: np.ma.array(np.zeros(len(y)), mask=y),
    "dates": lambda y: np.array(y, "M8[D]"),
    "frame": lambda y: lib("pandas").DataFrame({"x": 0.5, "y": y}),
    "frame of text": lambda y: lib("pandas").DataFrame({"y": list(map(str, y))}),
    "frame of lists": lambda y: lib("pandas").DataFrame({"y": [[label] for label in y]}),
    "categories": lambda y: lib("pandas").Series(y, dtype="category"),
    "nullable": lambda y: lib("pandas").Series([label or None for label in y], dtype="Int64"),
    "index": lambda y: lib("pandas").Series(0, y),
    "arrow": lambda y: lib("pyarrow").table({"y": y}),
    "datasets": lambda y: lib("datasets").Dataset.from_dict({"y": y}),
    "selection": lambda y: lib("datasets").Dataset.from_dict({"x": [3, 4]}).select(y),
    "stream": lambda y: lib("datasets").Dataset.from_dict({"y": y}).to_iterable_dataset(),
    "scipy": lambda y: lib("scipy.sparse").csr_matrix([y]),
    "picture": lambda y: lib("PIL.Image").fromarray(np.array([y], "u1")),
    "tensor": lambda y: lib("torch").tensor(y).bfloat16(),
    "sparse tensor": lambda y: lib("torch").tensor(y).to_sparse(),
    "loader": loader,
    "subset": lambda y: lib("torch").utils.data.Subset(range(2), y),
    "sampler": lambda y: loader([3, 4], sampler=lib("torch").utils.data.SubsetRandomSampler(y)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_rare_label_anywhere_tells_data_apart(kind):
    def make(rare):
        return KINDS[kind]([int(at == rare) for at in range(COUNT)])

    places = (0, 1, 255, 256, 701, COUNT - 2)
    digests = [Aspect(make(rare)).digest for rare in places]
    assert len(set(digests)) == len(places)
    assert Aspect(make(701)).digest == digests[4]
    if kind not in ("closure", "stream"):  # a retry may get it from a checkpoint
        assert Aspect(pickle.loads(pickle.dumps(make(701)))).digest == digests[4]


def test_the_layout_in_memory_does_not_count():
    pyarrow, torch = lib("pyarrow"), lib("torch")
    values = np.arange(3 * 2**19).reshape(3, -1)
    words = [str(number) if number % 7 else None for number in range(1000)]
    for one, other in (
        (values, np.asfortranarray(values)),
        (torch.tensor(values), torch.tensor(values).T.contiguous().T),
        (pyarrow.chunked_array([words[3:]]), pyarrow.chunked_array([words[:500], words[500:] * 2]).slice(3, 997)),
        (["ab"] * 2, ["ab", "".join("ab")]),
    ):
        assert Digester().digest(one) == Digester().digest(other)


def test_another_process_agrees_whatever_its_sets_order():
    code = (
        "from colabguard.resume.aspects import digest; print(digest([set('abcdef'), frozenset({('a', 1), 'b', 'c'})]))"
    )
    environments = ({**os.environ, "PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", code], env=each) for each in environments}) == 1


def test_sizes_models_generators_and_private_counters_are_no_part_of_a_calls_data():
    def make(size):
        data = Private(loader([1, 2, 3], batch_size=size))
        vars(data).update(batch_size=size, _calls=size, rng=np.random.default_rng(), net=lib("torch").nn.Linear(2, 2))
        return data

    assert aspects.digest(make(1)) == aspects.digest(make(2))


def test_a_large_view_is_never_copied_whole():
    view = np.zeros((4096, 4096), "f4").T[::-1]
    data = [view, lib("pandas").DataFrame(view[:, :8]), [[0.5] * 2**16] * 256]
    Aspect(data[1])  # loads the adapters
    tracemalloc.start()
    try:
        Aspect(data)
        assert tracemalloc.get_traced_memory()[1] < view.nbytes / 8
    finally:
        tracemalloc.stop()


def test_what_can_change_is_read_at_once_and_a_mapped_file_when_needed(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(1000))
    mapped, labels = np.load(tmp_path / "x.npy", "r"), np.zeros(3)
    early, expected = Aspect([mapped, labels]), Aspect([mapped, labels]).digest
    labels[0] = 1
    assert early.unread_bytes() == mapped.nbytes
    assert (early.digest, early.unread_bytes()) == (expected, 0)
    np.load(tmp_path / "x.npy", "r+")[500] = 2
    assert Aspect([mapped, np.zeros(3)]).digest != expected
