"""No kind of training goes on from a checkpoint that was made with other labels, and each does with the same ones."""

import importlib.util

import pytest

OPTIONS = "--checkpoint-every 0 --checkpoint-dir drive"
SETUP = """
import os, colabguard, numpy as np, pandas as pd
def visit(step):
    if step == 2 and os.path.exists("stop"):
        raise ValueError("stopped")
    with open("visits", "a") as file:
        print(step, file=file)
def labels(rare):
    return [float(at == rare) for at in range(40)]
"""
LOOP = """
def step(total):
    total += len(data)
def train():
    noise, total = np.random.default_rng().random(2), np.random.default_rng().random(2)
    for epoch in colabguard.resumable(range(3), total):
        visit(epoch)
        step(total)
"""
LIGHTNING = """
import lightning, torch
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def on_train_epoch_start(self):
        visit(self.current_epoch)
    def training_step(self, rows, _):
        return self.layer(rows[:, None].float()).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(data, 40)
class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self._rows = list(data)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(self._rows, 40)
def train():
    lightning.Trainer(max_epochs=3, accelerator="cpu", barebones=True).fit(Net(), {})
"""
TRAINER = """
import datasets, torch, transformers
class Visit(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        visit(state.global_step)
class Net(torch.nn.Linear):
    def forward(self, y):
        return {"loss": super().forward(y[:, None]).mean()}
def train():
    args = transformers.TrainingArguments("out", max_steps=3, save_strategy="no", report_to="none", use_cpu=True)
    transformers.Trainer(Net(1, 1), args, train_dataset=data, callbacks=[Visit()]).train()
"""
KERAS = """
import keras
def train():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: visit(epoch))
    model.fit(np.ones((40, 1)), data, 40, 3, verbose=0, callbacks=[callback])
"""
CALL, CELL = "train()", "for epoch in range(3):\n    visit(epoch)\n    len(data)"
CASES = {  # what it needs, its definitions, the cell, and its data made from `y`
    "loop over a frame": ("", LOOP, CALL, "pd.DataFrame({'y': y})"),
    "loop over a list": ("", LOOP, CALL, "y"),
    "loop that finds its state": (
        "",
        LOOP.replace(", total):", "):").replace("n():", "n(y=data):"),
        CALL,
        "np.array(y)",
    ),
    "cell with numpy scalars": ("", "", CELL, "list(np.array(y))"),
    "cell with a set of pairs": ("", "", CELL, "set(enumerate(y))"),
    "cell with a column of text": ("", "", CELL, "pd.Series(list(map(str, y)))"),
    "cell with an arrow table": ("pyarrow", "import pyarrow", CELL, "pyarrow.table({'y': y})"),
    "lightning loader": ("lightning", LIGHTNING.format("torch.utils.data.DataLoader(data, 40)"), CALL, "y"),
    "lightning data module": ("lightning", LIGHTNING.format("Data()"), CALL, "y"),
    "lightning module's own": ("lightning", LIGHTNING.format("None"), CALL, "torch.tensor(y)"),
    "trainer rows": ("transformers", TRAINER, CALL, "[{'y': each} for each in y]"),
    "trainer dataset": ("transformers", TRAINER, CALL, "datasets.Dataset.from_dict({'y': y})"),
    "keras": ("keras", KERAS, CALL, "pd.Series(y)"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_goes_on_only_with_the_same_labels(kernel, case):
    needs, definitions, cell, data = CASES[case]
    if needs and not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")

    def visits(rare, *, fails):
        imports = [line for line in definitions.splitlines() if line.startswith("import")]
        kernel.ok("\n".join([SETUP, *imports, f"y = labels({rare})", f"data = {data}", definitions]))
        (kernel.cwd / "visits").write_text("")
        (kernel.cwd / "stop").touch() if fails else (kernel.cwd / "stop").unlink()
        kernel.guard(cell, OPTIONS, fails=fails)
        return (kernel.cwd / "visits").read_text().split()

    assert visits(2, fails=True) == ["0", "1"]
    assert visits(3, fails=True) == ["0", "1"]
    assert "other" in " ".join(kernel.last_run()["notes"])
    assert visits(3, fails=False) == ["2"], kernel.last_run()["notes"]
