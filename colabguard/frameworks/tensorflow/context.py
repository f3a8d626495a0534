"""TensorFlow's process-wide state. Nothing here starts its runtime, which takes the GPU and rules out a fork."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config as framework
from tensorflow.python.ops import stateful_random_ops

from colabguard.state.adapters import Adapters

Startup = tuple[Any, ...]


def adapt(adapters: Adapters) -> None:
    config, experimental = tf.config, tf.config.experimental
    adapters.setting("tensorflow:startup", startup, configure)
    adapters.setting("tensorflow:random", _random, _put_random, random=True)
    adapters.setting("tensorflow:generator", _generator, _put_generator, random=True)
    adapters.setting("tensorflow:eager functions", config.functions_run_eagerly, config.run_functions_eagerly)
    adapters.setting(
        "tensorflow:tf32", experimental.tensor_float_32_execution_enabled, experimental.enable_tensor_float_32_execution
    )
    on, off = framework.enable_op_determinism, framework.disable_op_determinism
    adapters.switch("tensorflow:deterministic", framework.is_op_determinism_enabled, on, off)
    adapters.setting("tensorflow:jit", lambda: context.context()._optimizer_jit, _put_jit)


def has_started() -> bool:
    return getattr(context.context_safe(), "_context_handle", None) is not None


def kernel_bound() -> str | None:
    if not tf.executing_eagerly():
        return "TensorFlow is in graph mode"
    return "the kernel holds the TPU" if "TPU" in _kinds_in_use() else None


def gpu_pool() -> tuple[str, str] | None:
    advice = "To isolate such cells, turn memory growth on, and build and train the model in one guarded cell"
    return ("TensorFlow", advice) if "GPU" in _kinds_in_use() else None


def _kinds_in_use() -> set[str]:
    return {device.device_type for device in tf.config.list_logical_devices()} if has_started() else set()


def startup() -> Startup:
    """What can be set only before the first operation. Each tensor carries it, since settings arrive after them."""
    now = context.context()
    devices = now._physical_devices or ()
    return (
        now._intra_op_parallelism_threads,
        now._inter_op_parallelism_threads,
        tuple(device.name for device in devices if device not in now._visible_device_list),
        tuple(device.name for device in devices if (now._memory_growth_map or {}).get(device)),
        tuple((device.name, tuple(map(tuple, parts))) for device, parts in now._virtual_device_map.items()),
    )


def configure(wanted: Startup) -> None:
    if has_started() or wanted == startup():
        return
    intra, inter, hidden, growing, virtual = wanted
    if intra is not None:
        tf.config.threading.set_intra_op_parallelism_threads(intra)
    if inter is not None:
        tf.config.threading.set_inter_op_parallelism_threads(inter)
    if not (hidden or growing or virtual):
        return
    devices = {device.name: device for device in tf.config.list_physical_devices()}
    tf.config.set_visible_devices([device for name, device in devices.items() if name not in hidden])
    for name in growing:
        tf.config.experimental.set_memory_growth(devices[name], True)
    for name, parts in virtual:
        logical = [tf.config.LogicalDeviceConfiguration(*part) for part in parts]
        tf.config.set_logical_device_configuration(devices[name], logical)


def _random() -> Any:
    now = context.context()
    return None if now._seed is None else (int(now._seed), now._rng.getstate())


def _put_random(state: Any) -> None:
    if state != _random():
        context.set_global_seed(state and state[0])
        if state:
            context.context()._rng.setstate(state[1])


def _generator() -> Any:
    generator = stateful_random_ops.global_generator
    return generator and (generator.state.numpy().tolist(), int(generator.algorithm))


def _put_generator(state: Any) -> None:
    if state and (generator := stateful_random_ops.global_generator) and int(generator.algorithm) == state[1]:
        generator.reset(state[0])
    elif state:
        tf.random.set_global_generator(tf.random.Generator.from_state(*state))


def _put_jit(on: bool | None) -> None:
    if on is not None:
        tf.config.optimizer.set_jit(on)
