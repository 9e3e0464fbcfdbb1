"""CUDA's rules on a machine without a GPU, so that `test_cuda.py` runs everywhere.

All arithmetic is the CPU's. Some storages are said to be on the GPU, and each call of PyTorch is
held to what CUDA allows with them. A graph is a list of ATen calls on fixed tensors. This cannot
show a GPU's rounding, its order of sums, missing kernels, streams, or other processes.
"""

import importlib
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
READS_VALUES = {"item", "tolist", "nonzero", "unique", "equal", "allclose", "masked_select"}
READS_VALUES |= {"__bool__", "__int__", "__float__", "__index__", "bincount"}
# Their other tensors may lie anywhere.
LIKE_THE_FIRST = {"copy_", "expand_as", "view_as", "reshape_as", "backward", "register_hook"}
LIKE_THE_FIRST |= {"__deepcopy__", "__reduce_ex__", "_pack_padded_sequence"}
NO_COMPUTATION = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "result_type"}
NO_COMPUTATION |= {"device"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def tensors(*values):
    """Not `tree_leaves`, which would take most of the tests' time."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors(*(value.values() if isinstance(value, dict) else value))
    return found


def storage(tensor):
    with torch._C.DisableTorchFunction():
        while _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_on_gpu(tensor):
    return hasattr(storage(tensor), "is_on_gpu")


def placed_on_gpu(result):
    for tensor in tensors(result):
        storage(tensor).is_on_gpu = True
    return result


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.sync_debug_mode = "default"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in NO_COMPUTATION:
            return func(*args, **kwargs)
        if name == "__get__":
            return self.attribute(func, args[0])
        if func in (Tensor.to, Tensor.type_as):
            return self.to(*args, **kwargs)
        if func in (Tensor.cpu, Tensor.cuda):
            return self.to(args[0], name)
        if name in ("__getitem__", "__setitem__"):
            return self.indexed(func, *args)
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return self.to(args[0].detach(), CPU).numpy()
        if func in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE
        if kwargs.get("device") is not None:
            return self.created(func, name, args, kwargs)
        return self.computed(func, name, args, kwargs)

    def wait(self):
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=3)

    def attribute(self, getter, tensor):
        if not is_on_gpu(tensor):
            return getter(tensor)
        shown = {"device": GPU, "is_cuda": True, "is_cpu": False}
        name = getattr(getter.__self__, "__name__", "")
        return shown[name] if name in shown else placed_on_gpu(getter(tensor))

    def to(self, tensor, *args, device=None, non_blocking=False, copy=False, **options):
        to_gpu, flags = is_on_gpu(tensor), []
        for value in (device, *args):
            if isinstance(value, Tensor):
                to_gpu, options["dtype"] = is_on_gpu(value), value.dtype
            elif isinstance(value, torch.dtype):
                options["dtype"] = value
            elif isinstance(value, bool):
                flags.append(value)
            elif value is not None:
                to_gpu = torch.device(value).type == "cuda"
        crosses = to_gpu != is_on_gpu(tensor)
        if crosses and Graph.is_capturing:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during graph capture")
        if crosses and tensor.numel() and not (non_blocking or any(flags[:1])):
            self.wait()
        result = tensor.to(copy=copy or crosses, **options)
        return placed_on_gpu(result) if to_gpu else result

    def indexed(self, func, tensor, index, *assigned):
        for part in index if isinstance(index, tuple) else [index]:
            is_there = isinstance(part, Tensor) and is_on_gpu(part)
            if is_there and not is_on_gpu(tensor) and part.dim():
                raise RuntimeError("indices should be on the cpu or on the tensor's device")
            is_uploaded = isinstance(part, list | np.ndarray | Tensor) and not is_there
            if is_on_gpu(tensor) and (is_uploaded or (is_there and part.dtype == torch.bool)):
                self.wait()
        if any(is_on_gpu(value) != is_on_gpu(tensor) for value in tensors(assigned)):
            self.wait()
        result = func(tensor, index, *assigned)
        return placed_on_gpu(result) if is_on_gpu(tensor) else result

    def created(self, func, name, args, kwargs):
        if torch.device(kwargs["device"]).type != "cuda":
            result = func(*args, **kwargs)
            return self.to(result, CPU) if isinstance(result, Tensor) else result
        kwargs["device"] = CPU
        result = func(*args, **kwargs)
        return self.to(result, GPU) if name in FROM_PYTHON else placed_on_gpu(result)

    def computed(self, func, name, args, kwargs):
        given = tensors(args[0]) if name in LIKE_THE_FIRST else tensors(args, kwargs)
        on_cpu = [tensor for tensor in given if not is_on_gpu(tensor)]
        if name == "copy_" and is_on_gpu(args[0]) != is_on_gpu(args[1]):
            self.wait()
        if len(on_cpu) == len(given):
            return func(*args, **kwargs)
        if name in RECURRENT:
            return placed_on_gpu(self.by_cudnn(func, args))
        changes_first = name.endswith("_") and not name.endswith("__")
        for tensor in on_cpu:  # a pointwise operator may take a single number from the CPU
            if tensor.dim() or name in ("cat", "stack") or (changes_first and tensor is args[0]):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name in READS_VALUES or name in FROM_PYTHON:
            self.wait()
        result = func(*args, **kwargs)
        placed_on_gpu(result[0] if name == "_pack_padded_sequence" else result)
        return result

    def by_cudnn(self, func, args):
        def refuse(_):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

        is_training = [value for value in args if isinstance(value, bool)][1]
        result = func(*args)
        for output in tensors(result):
            if output.requires_grad and torch.backends.cudnn.enabled and not is_training:
                output.register_hook(refuse)
        return result


class Graph(TorchDispatchMode):
    """A capture must compute to go on, so what it has overwritten is put back at its end."""

    is_capturing = False

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def capture_begin(self, pool, capture_error_mode):
        Graph.is_capturing = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        Graph.is_capturing = False
        with torch._C.DisableTorchFunction():
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)

    def pool(self):
        return None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        names = (argument.name for argument in func._schema.arguments)
        named = dict(zip(names, given[0], strict=False)) | given[1]
        for argument in func._schema.arguments:
            # BatchNorm's schema does not say that it writes its statistics.
            if argument.is_write or argument.name.startswith("running_"):
                written = tensors(named.get(argument.name))
                self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = func(*args, **kwargs)
        self.calls.append((func, *given, tree_map_only(Tensor, Tensor.detach, result)))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, kept in self.calls:
                results = tree_leaves(func(*args, **kwargs))
                for target, result in zip(tree_leaves(kept), results, strict=True):
                    if isinstance(target, Tensor) and target.data_ptr() != result.data_ptr():
                        target.copy_(result)


class AnyGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)

    def __init__(self, device=None):
        pass


@contextmanager
def stand_in_gpu():
    # As they load, these look for CUDA, and would remember it in the tests that follow.
    for library in ("torch._dynamo", "peft"):
        importlib.import_module(library)
    gpu = StandIn()
    cuda = mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: Graph.is_capturing,
        get_device_properties=lambda _: SimpleNamespace(total_memory=16 * 2**30),
        device=lambda _: nullcontext(),
        stream=lambda _: nullcontext(),
        Stream=lambda _: None,
        CUDAGraph=Graph,
        manual_seed=lambda _: None,
        get_rng_state=lambda _: torch.zeros(1),
        set_rng_state=lambda *_: None,
        get_sync_debug_mode=lambda: gpu.sync_debug_mode,
        set_sync_debug_mode=lambda mode: setattr(gpu, "sync_debug_mode", mode),
    )
    with cuda, mock.patch("torch.Generator", AnyGenerator), gpu:
        yield
