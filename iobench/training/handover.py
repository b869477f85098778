"""Shared memory that a DataLoader worker fills again once the trainer has let go of it.

torch makes new shared memory for every batch, and faulting it in costs several times what reading does.
"""

import math
import os
import weakref
from collections import deque
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from iobench.core.items import Array, DType, Shape

# The first byte says who has the batch. The rest of the header keeps the data aligned.
_HEADER_BYTES = 64
_WITH_WORKER, _LENT, _GONE = range(3)
_MOST_BUFFERS = 16


def _bytes_of(storage: torch.UntypedStorage) -> Array:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


class _Buffer:
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.storage = torch.UntypedStorage._new_shared(_HEADER_BYTES + size_bytes)  # type: ignore[no-untyped-call]
        self.bytes = _bytes_of(self.storage)
        self.bytes[0] = _WITH_WORKER
        self.values: weakref.ref[Array] | None = None

    @property
    def is_free(self) -> bool:
        return self.bytes[0] == _WITH_WORKER and (self.values is None or self.values() is None)


class _Lendable(torch.Tensor):
    """A batch in a buffer. torch takes it for private memory, and so copies any view that is sent."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    buffer: _Buffer

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


_buffers: deque[_Buffer] = deque(maxlen=_MOST_BUFFERS)
_recent_sizes: deque[int] = deque(maxlen=_MOST_BUFFERS)
_forks = 0


def is_lendable(batch: torch.Tensor) -> bool:
    return isinstance(batch, _Lendable)


def shared_batch(shape: Shape, dtype: DType) -> torch.Tensor:
    """Return a tensor that reaches the trainer without a copy. For use in a worker."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if torch.multiprocessing.get_sharing_strategy() == "file_system":  # type: ignore[no-untyped-call]
        # Such memory outlives a worker that exits while it holds it, so none is kept.
        storage = torch.UntypedStorage._new_shared(size_bytes)  # type: ignore[no-untyped-call]
        return torch.from_numpy(np.empty(0, dtype)).set_(storage).resize_(shape)
    _recent_sizes.append(size_bytes)
    buffer = None
    for _ in range(len(_buffers)):  # taken out while it is looked at, so that no other thread can claim it
        known = _buffers.popleft()
        if known.bytes[0] == _GONE:
            continue
        if buffer is None and known.is_free and known.size_bytes == size_bytes:
            buffer = known
        elif not known.is_free or _recent_sizes.count(known.size_bytes) > 1:
            _buffers.append(known)
    buffer = buffer or _Buffer(size_bytes)
    values: Array = np.ndarray(shape, dtype, buffer.bytes, _HEADER_BYTES)
    buffer.values = weakref.ref(values)  # every tensor and array over this memory keeps it alive
    _buffers.append(buffer)
    batch = torch.Tensor._make_subclass(_Lendable, torch.from_numpy(values))
    batch.buffer = buffer
    return batch


def _lend(batch: _Lendable) -> tuple[Any, ...]:
    buffer = batch.buffer
    is_unaltered = batch.data_ptr() == buffer.bytes.ctypes.data + _HEADER_BYTES and batch.is_contiguous()
    if buffer.bytes[0] != _WITH_WORKER or not is_unaltered or batch.requires_grad:
        try:
            copy = batch.detach().clone().share_memory_()  # type: ignore[no-untyped-call]
        except RuntimeError as error:  # the queue's thread would drop the batch, and the trainer wait for it
            return _fail, (str(error),)
        return torch.as_tensor, (copy.requires_grad_(batch.requires_grad),)
    buffer.bytes[0] = _LENT
    return _borrow, (buffer.storage, tuple(batch.shape), batch.numpy().dtype)


def _fail(reason: str) -> None:
    raise RuntimeError(reason)


def _borrow(storage: torch.UntypedStorage, shape: Shape, dtype: DType) -> torch.Tensor:
    shared = _bytes_of(storage)
    values: Array = np.ndarray(shape, dtype, shared, _HEADER_BYTES)
    weakref.finalize(values, _give_back, shared, _forks).atexit = False
    return torch.from_numpy(values)


def _give_back(shared: Array, forks_before: int) -> None:
    """Let the worker reuse the buffer, unless a fork has given the batch to a second process."""
    shared[0] = _WITH_WORKER if _forks == forks_before else _GONE


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
ForkingPickler.register(_Lendable, _lend)
