"""A second device for machines without a GPU: the CPU's memory and kernels, under CUDA's rules.

It is registered as torch's backend for out-of-tree devices, so its tensors are ordinary ones, whose
device is `fake:0`. As on a GPU, an operation refuses to mix them with the host's tensors, and NumPy
cannot read them. It also counts every read back to the host, at which a GPU would have to wait.

It does not run ahead of the host, and has neither FlexAttention's kernels nor a limit on memory.
A backend cannot be unregistered, so call `install` only in a process of its own.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, UntypedStorage
from torch.utils import backend_registration

aten = torch.ops.aten

NAME = "fake"
_INDEXING = (aten.index.Tensor, aten.index.Tensor_out, aten._index_put_impl_.default)
_AUTOCAST = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# A registration lasts only as long as its library.
_operators = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")
_reads: Counter[str] = Counter()


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    def get_rng_state(self, device=None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device=None) -> None:
        torch.set_rng_state(state)


def install() -> torch.device:
    """Register the device with torch, and return it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    # torch builds the other operators out of those that have a kernel for the CPU.
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, name = qualified.partition("::")
        if namespace != "aten":
            continue
        operator = _operator(name)
        kernel = _change_view if operator.is_view or name.startswith("set_.") else _run_on_host
        _operators.impl(name, partial(kernel, operator), "PrivateUse1")
    _operators.impl("_copy_from", _copy_from, "PrivateUse1")
    # `copy.deepcopy` clones storages, for which torch would need an allocator written in C++.
    torch.UntypedStorage.clone = _clone_storage

    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST:
        _operators.impl(name, partial(_autocast, _operator(name)), "AutocastPrivateUse1")
    return torch.device(NAME, 0)


@contextmanager
def host_reads() -> Iterator[Counter[str]]:
    """Count the reads back to the host in a block, by the line of forkgym that made each."""
    before, made = _reads.copy(), Counter()
    yield made
    made.update(_reads - before)


def _operator(name: str) -> torch._ops.OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _change_view(operator, *args, **kwargs):
    """Shapes and strides are handled alike on every device, and no memory is touched."""
    return operator.redispatch(_CPU_KERNEL, *args, **kwargs)


def _run_on_host(operator, *args, **kwargs):
    """Run the CPU's kernel on the same memory, and label the results as the device's."""
    given = list(_tensors([*args, *kwargs.values()]))
    _refuse_host_tensors(operator, args, given)
    if _waits_for_device(operator, args):
        _count_read()

    aliases = {id(tensor): _on_host(tensor) for tensor in given}
    host_args = _replaced(args, lambda tensor: aliases[id(tensor)])
    host_kwargs = {key: _replaced(kwargs[key], lambda t: aliases[id(t)]) for key in kwargs}
    if "device" in kwargs:
        host_kwargs["device"] = torch.device("cpu")
    result = operator(*host_args, **host_kwargs)

    originals = {id(aliases[id(tensor)]): tensor for tensor in given}

    def labelled(host: Tensor) -> Tensor:
        if id(host) in originals:  # it was written in place, and may have been resized
            return _point_at(originals[id(host)], host)
        return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)

    return _replaced(result, labelled)


def _refuse_host_tensors(operator, args, given: list[Tensor]) -> None:
    """CUDA takes from the host only single numbers, and the indices in `tensor[indices]`."""
    indices = {id(index) for index in args[1]} if operator in _INDEXING else set()
    for tensor in given:
        if tensor.is_cpu and tensor.dim() and id(tensor) not in indices:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {operator} got one on the cpu."
            )


def _waits_for_device(operator, args) -> bool:
    """Whether the host needs the tensors' values for the result, or for the result's shape."""
    if operator in _INDEXING:
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    tags = operator.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    if target.is_cpu:
        _count_read()
    _on_host(target).copy_(_on_host(source))
    return target


def _count_read() -> None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("forkgym."):
            _reads[f"{module}:{line}"] += 1
            return
    _reads["outside forkgym"] += 1


def _autocast(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)

    def lowered(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor

    with torch.autocast(NAME, dtype, enabled=False):
        return operator(*_replaced(args, lowered), **kwargs)


def _on_host(tensor: Tensor) -> Tensor:
    """A tensor of the CPU that shares the memory of this one."""
    if tensor.is_cpu:
        return tensor
    place = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *place)


def _point_at(tensor: Tensor, host: Tensor) -> Tensor:
    """Make a tensor of the device share the memory and the shape of one of the CPU."""
    storage = _storage_on_device(host.untyped_storage())
    place = (host.storage_offset(), host.shape, host.stride())
    return _change_view(aten.set_.source_Storage_storage_offset, tensor, storage, *place)


def _storage_on_device(host: UntypedStorage) -> UntypedStorage:
    device = torch.device(NAME, 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host  # which also keeps the memory alive
    return storage


def _clone_storage(storage: UntypedStorage) -> UntypedStorage:
    if storage.device.type == NAME:
        return _storage_on_device(storage.host.clone())
    return UntypedStorage(storage.nbytes(), device=storage.device).copy_(storage)


def _tensors(values) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _replaced(value, replace):
    """The value with each tensor in it replaced."""
    if isinstance(value, Tensor):
        return replace(value)
    if isinstance(value, list | tuple):
        return tuple(_replaced(each, replace) for each in value)
    return value
