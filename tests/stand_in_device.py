"""A device that computes on the processor, but is as strict as a GPU: it refuses mixed devices and ``.numpy()``.

Importing this changes torch for the whole process, so only a subprocess does it.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = torch.device("standin", 0), torch.ops.aten
# As on a GPU, these may take a tensor of the processor: a copy, or indices.
MIXING = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        wrapper.held = held
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_host = any(type(each) is torch.Tensor and each.ndim for each in tree_leaves((args, kwargs)))
        if on_host and not (function in MIXING and (function is aten.copy_.default or isinstance(args[0], cls))):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")
        own_args, own_kwargs = tree_map(lambda each: getattr(each, "held", each), (args, kwargs))
        result = function(*own_args, **own_kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
        if function._schema.is_mutable and isinstance(result, torch.Tensor):
            return args[0]
        if (kwargs.get("device") or DEVICE).type == "cpu":
            return result
        return tree_map(lambda each: cls(each) if isinstance(each, torch.Tensor) else each, result)


def _made(function):
    return lambda *args, **kwargs: OnDevice(function(*args, **kwargs | {"device": "cpu"}))


LIBRARY = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default):
    LIBRARY.impl(factory, _made(factory), "PrivateUse1")
