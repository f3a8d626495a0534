"""The simulated card's arithmetic: each of PyTorch's CUDA operators runs its CPU twin on the card's memory.

Results are allocated by PyTorch's own CUDA allocator, so its cache, its statistics and its errors are the real ones.
"""

import ctypes
import functools
import warnings

import torch

SHIFT = 0x400000000000  # as in card.c
# These only allocate, describe or read memory, which card.c does.
NATIVE = {
    "empty", "empty_strided", "resize_", "set_", "view", "as_strided", "_reshape_alias", "unfold", "view_as_real",
    "view_as_complex", "record_stream", "is_set_to", "_local_scalar_dense", "_efficientzerotensor", "_fused_sdp_choice",
}  # fmt: skip
# These have no CUDA entry of their own, but reach CUDA kernels directly.
ALSO = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
# Their fused CUDA cells have no CPU twin.
RECURRENT = [f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
# These check their indices on the card.
ASSERTING = ("index_select", "index.", "nll_loss")

driver = ctypes.CDLL("libcuda.so.1")
libraries = []  # a library's operators go when it does


def load():
    """Called at the end of `import torch`, as a device back end."""
    torch.backends.cudnn.enabled = False
    for name in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
    start = torch._C._cuda_init
    torch._C._cuda_init = lambda: (start(), register())[0]


def register():
    from torch._decomp import decomposition_table

    library = torch.library.Library("aten", "IMPL")
    libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing an operator
        for name in ALSO.union(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")):
            space, _, short = name.partition("::")
            if space == "aten" and short.partition(".")[0] not in NATIVE:
                library.impl(short, functools.partial(launch, short), "CUDA")
        for name in RECURRENT:
            for key in ("AutogradCUDA", "CUDA"):
                library.impl(name, functools.partial(recur, decomposition_table[operator(name)]), key)


def recur(decomposition, *args):
    """PyTorch's decomposition gives an LSTM's state an axis too many."""
    outputs, *states = decomposition(*args)
    return outputs, *(state.flatten(0, -3) for state in states)


@functools.cache
def operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def seen_from_host(tensor):
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        if tensor.numel():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    host = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() + SHIFT, torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        host, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return view.conj() if tensor.is_conj() else view


def each(function, value):
    return (
        type(value)([each(function, item) for item in value]) if isinstance(value, (list, tuple)) else function(value)
    )


def launch(name, *args, **kwargs):
    """An index out of range is a device-side assert, which spoils the context for good."""
    if not driver.card_has_asserted():
        try:
            return run(name, *args, **kwargs)
        except IndexError:
            if not name.startswith(ASSERTING):
                raise
            driver.card_assert()
    return torch._C._cuda_synchronize()  # raises in PyTorch's own words


def run(name, *args, **kwargs):
    call, pairs, on_host, generators = operator(name), {}, [], []

    def lower(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            view = seen_from_host(value)
            pairs[id(view)] = view, value
            return view
        if isinstance(value, torch.Tensor):
            on_host.append(value)
        if isinstance(value, torch.Generator):
            return generators.append(value)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, torch.Tensor) or any(value is given for given in on_host):
            return value
        view, result = pairs.get(id(value), (None, None))
        if result is not None and result.shape == view.shape:
            return result
        result = torch.empty_like(value, device="cuda") if result is None else result.resize_(value.shape)
        seen_from_host(result).copy_(value)
        return result

    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        args, kwargs = each(lower, args), {key: each(lower, value) for key, value in kwargs.items()}
        if any(tensor.dim() for tensor in on_host) and not name.startswith(("copy_", "index.", "_index_put", "_pack")):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
            )
        if torch.Tag.nondeterministic_seeded not in call.tags:
            return each(lift, call(*args, **kwargs))
        generator, saved = (generators or torch.cuda.default_generators)[0], torch.default_generator.get_state()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
        generator.set_offset(generator.get_offset() + 4)
        try:
            return each(lift, call(*args, **kwargs))
        finally:
            torch.default_generator.set_state(saved)
