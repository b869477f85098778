"""The ways in which an epoch's batches come to the training thread."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from iobench.training.batches import size_bytes
from iobench.training.devices import Sent
from iobench.training.draws import Seeds
from iobench.training.epochs import Epoch, Task
from iobench.training.fetching import Fetcher, Request, WorkerDataset
from iobench.training.prefetch import Prefetcher, Reserve

Send = Callable[[Any], Sent]


class Feed(ABC):
    """A batch that fails is passed over by the next call, as with torch."""

    def __init__(self, epoch: Epoch, fetcher: Fetcher, send: Send) -> None:
        self._epoch, self._fetcher, self._send = epoch, fetcher, send
        self._under_way: deque[Task] = deque()

    @abstractmethod
    def take(self) -> tuple[Task, Sent]:
        """Raise `StopIteration` at the end of the epoch."""

    def has_more(self) -> bool:
        return bool(self._under_way) or self._epoch.has_more()

    def close(self) -> None:  # noqa: B027
        pass

    def _request(self, task: Task) -> Request:
        return Request(task.indices, Seeds(self._epoch.entropy, task.tickets))


class InTurn(Feed):
    """Each batch is made when it is asked for."""

    def take(self) -> tuple[Task, Sent]:
        task = next(self._epoch)
        return task, self._send(self._fetcher.load(self._request(task)))


class OnThreads(Feed):
    def __init__(
        self,
        epoch: Epoch,
        fetcher: Fetcher,
        send: Send,
        threads: Callable[[], int],
        drawn_ahead: int,
        *,
        runs_their_code: bool,
    ) -> None:
        super().__init__(epoch, fetcher, send)
        self._prefetcher = Prefetcher(threads)
        # A fixed number, or what a sampler draws from a generator would depend on timing.
        self._drawn_ahead = drawn_ahead
        self._load = _Whole(fetcher, send).load if runs_their_code or fetcher.loads_alone else None

    def take(self) -> tuple[Task, Sent]:
        while len(self._under_way) <= self._drawn_ahead and self._epoch.has_more():
            self._under_way.append(task := next(self._epoch))
            self._prefetcher.submit(functools.partial(self._load or self._fetcher.read, self._request(task)))
        if not self._under_way:
            raise StopIteration
        task = self._under_way.popleft()
        with contextlib.closing(self._prefetcher.take()) as pieces:
            if self._load:
                (sent,) = pieces
                return task, sent
            return task, self._send(self._fetcher.finish(self._request(task), pieces))

    def close(self) -> None:
        self._prefetcher.close()


class _Whole:
    """Loads all of a batch on a thread."""

    def __init__(self, fetcher: Fetcher, send: Send) -> None:
        self._fetcher, self._send = fetcher, send
        self._has_gradients, self._largest_bytes = torch.is_grad_enabled(), 0

    def load(self, request: Request, reserve: Reserve) -> Iterator[Sent]:
        with torch.set_grad_enabled(self._has_gradients):
            if self._fetcher.loads_alone:
                batch = self._fetcher.load(request, reserve)
            else:
                reserve(self._largest_bytes)
                batch = self._fetcher.load(request)
                self._largest_bytes = max(self._largest_bytes, size_bytes(batch))
            sent = self._send(batch)
        del batch
        yield sent


class Requests:
    """The sampler of the DataLoader that runs a Loader's workers."""

    def __init__(self) -> None:
        self.remaining: Iterator[Any] = iter(())
        self.owner: object = None

    def __iter__(self) -> Iterator[Any]:
        return self.remaining


def _as_it_is(batch: Any) -> Any:
    return batch


class Workers:
    """torch's own workers. They get the dataset itself, unless its crops are to follow the Loader's seeds."""

    def __init__(self, fetcher: Fetcher, **options: Any) -> None:
        self.requests = Requests()
        self.take_seeds = fetcher.is_ours or fetcher.seeds_their_code
        dataset: Any = WorkerDataset(fetcher) if self.take_seeds else fetcher.dataset
        options["collate_fn"] = _as_it_is if self.take_seeds else fetcher.collate_fn
        if fetcher.is_batched and not self.take_seeds:
            self.loader = DataLoader(dataset, batch_sampler=self.requests, **options)
        else:
            self.loader = DataLoader(dataset, None, sampler=self.requests, **options)


def _sent_off(under_way: deque[Task], entropy: int, with_seeds: bool, task: Task) -> Any:
    under_way.append(task)
    return Request(task.indices, Seeds(entropy, task.tickets)) if with_seeds else task.indices


class InWorkers(Feed):
    def __init__(self, epoch: Epoch, fetcher: Fetcher, send: Send, workers: Workers) -> None:
        super().__init__(epoch, fetcher, send)
        self._workers = workers
        self._start()

    def _start(self) -> None:
        requests, loader = self._workers.requests, self._workers.loader
        self._epoch.put_back(self._under_way)
        self._under_way.clear()
        # Not a method, as the cycle of references would keep persistent workers alive.
        send_off = functools.partial(
            _sent_off, self._under_way, self._epoch.entropy, self._workers.take_seeds
        )
        requests.remaining, requests.owner = map(send_off, self._epoch), self._epoch
        loader.generator = self._epoch.worker_generator
        self._batches: Any = iter(loader)

    def take(self) -> tuple[Task, Sent]:
        if self._workers.requests.owner is not self._epoch:  # a peek has used the persistent workers
            self._start()
        try:
            batch = next(self._batches)
        except Exception:
            if len(self._under_way) > self._batches._send_idx - self._batches._rcvd_idx:  # not a timeout
                self._under_way.popleft()
            raise
        return self._under_way.popleft(), self._send(batch)

    def close(self) -> None:
        if not self._workers.loader.persistent_workers:  # a traceback would keep them alive
            self._batches._shutdown_workers()
