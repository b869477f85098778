"""Copying batches to a device ahead of the step."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def _mapped(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to all that has a method `to`, in a copy of the batch's structure."""
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        mapped.update({name: _mapped(function, value) for name, value in batch.items()})
        return mapped
    if hasattr(batch, "to"):
        return function(batch)
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([_mapped(function, value) for value in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: _mapped(function, getattr(batch, name)) for name in names})
    return batch


def _pinned(value: Any) -> Any:
    return value.pin_memory() if isinstance(value, torch.Tensor) and value.is_cpu else value


class Transfer:
    """`send` runs on a loading thread, and `receive` on the trainer's."""

    def __init__(self, device: torch.device | None, pins: bool) -> None:
        self._device, self._pins = device, pins and torch.cuda.is_available()
        self._stream = None
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._device = self._stream.device  # plain "cuda" means another one on another thread

    def send(self, batch: Any) -> tuple[Any, Any]:
        if self._stream is None:
            return _mapped(_pinned, batch) if self._pins else batch, None

        def copied(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return _pinned(value).to(self._device, non_blocking=True) if is_tensor else value

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            return _mapped(copied, batch), self._stream.record_event()

    def receive(self, sent: tuple[Any, Any]) -> Any:
        batch, copied = sent
        if self._device is None:
            return batch
        if copied is not None:
            (stream := torch.cuda.current_stream(self._device)).wait_event(copied)

        def claimed(value: Any) -> Any:
            if copied is not None and isinstance(value, torch.Tensor):
                value.record_stream(stream)  # or its memory could be reused while the step reads it
            return value.to(self._device)

        return _mapped(claimed, batch)
