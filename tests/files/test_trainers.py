"""A trainer that goes on from a checkpoint leaves the logs and the saved models of an unbroken run."""

import importlib.util
import re

import pytest
from files.recording import tree

SET_UP = """
import os, signal
def die_once(now):
    if now and not os.path.exists("spared"):
        os.mkfifo("spared")
        os.kill(os.getpid(), signal.SIGKILL)
def steps(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    events = EventAccumulator(folder, {"tensors": 0}).Reload()
    return [each.step for each in (events.Scalars if tag in events.Tags()["scalars"] else events.Tensors)(tag)]
"""
KERAS = """
import keras, numpy as np, tensorflow as tf
from keras.callbacks import CSVLogger, LambdaCallback, ModelCheckpoint, TensorBoard
def train():
    os.makedirs("out")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(0)), "out/tf", 2)
    manager.save()
    x = np.ones((8, 2), "float32")
    saving = ModelCheckpoint("out/{epoch}.weights.h5", save_weights_only=True)
    dying = LambdaCallback(on_epoch_end=lambda epoch, _: die_once(epoch == 3))
    model.fit(x, x[:, :1], 4, 5, verbose=0, callbacks=[CSVLogger("out/log.csv"), TensorBoard("tb"), saving, dying])
def seen():
    return open("out/log.csv").read(), steps("tb/train", "epoch_loss")
"""
LIGHTNING = """
import lightning, torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, rows, number):
        die_once(self.global_step == 7)
        self.log("loss", loss := self.layer(rows).square().mean())
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
def train():
    torch.manual_seed(0)
    loggers = [CSVLogger("out", flush_logs_every_n_steps=1), TensorBoardLogger("tb")]
    quiet = dict(enable_progress_bar=False, enable_model_summary=False, accelerator="cpu", log_every_n_steps=1)
    loader = torch.utils.data.DataLoader(torch.ones(8, 2), 4)
    lightning.Trainer(max_epochs=5, logger=loggers, **quiet).fit(Net(), loader)
def seen():
    return open("out/lightning_logs/version_0/metrics.csv").read(), steps("tb/lightning_logs/version_0", "loss")
"""
TRAINER = """
import torch, transformers
class Dying(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        print(state.global_step, file=open("out/saved", "a"))
        die_once(state.global_step == 6)
class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
def train():
    os.makedirs("out")
    torch.manual_seed(0)
    quiet = dict(report_to="none", disable_tqdm=True, use_cpu=True, per_device_train_batch_size=2)
    args = transformers.TrainingArguments("out", max_steps=8, save_steps=2, save_total_limit=2, **quiet)
    transformers.Trainer(Net(2, 1), args, train_dataset=[{"x": torch.ones(2)}] * 8, callbacks=[Dying()]).train()
def seen():
    return open("out/saved").read()
"""


@pytest.mark.parametrize(
    ("library", "program"),
    [("keras", KERAS), ("lightning", LIGHTNING), ("transformers", TRAINER)],
    ids=["keras", "lightning", "trainer"],
)
def test_logs_and_saved_models_are_those_of_an_unbroken_run(kernel, library, program):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    results = []
    for spared in (True, False):
        kernel.reset()
        kernel.ok(SET_UP + program + "os.mkfifo('spared')" * spared)
        kernel.guard("train()", "--checkpoint-every 0")
        names = {re.sub(r"tfevents.*", "", name) for name in tree(kernel.cwd)}  # each process has its own
        results.append((names, kernel.value("seen()")))
    assert kernel.last_run()["attempts"][1]["resumed"] and results[1] == results[0]
