"""The code that a patch puts into the user's file. It runs on Python 3.8, and without iobench.

Each imports inside itself, so that no name of the user's is shadowed.
"""

ONE_THREAD = '''\
class _OneThread:
    """A worker_init_fn that keeps OpenMP, BLAS and OpenCV to one thread in each worker."""

    def __init__(self, worker_init_fn=None):
        self.worker_init_fn = worker_init_fn

    def __call__(self, worker_id):
        import sys, threadpoolctl

        if self.worker_init_fn is not None:
            self.worker_init_fn(worker_id)
        threadpoolctl.threadpool_limits(1)
        if "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(0)'''

DRAFTED = '''\
def _drafted(image, side):
    """Have Pillow decode a JPEG at a reduced scale, down to this shorter side."""
    image.draft(None, (side, side))
    return image'''

LOAD_DRAFTED = '''\
def _load_drafted(path):
    """ImageFolder's loader, decoding a JPEG at a reduced scale."""
    from PIL import Image

    with Image.open(path) as image:
        image.draft(None, ({side}, {side}))
        return image.convert("RGB")'''

WHOLE_BATCHES = '''\
def _whole_batches(loader):
    """Return a loader of the same batches that indexes the dataset once for each."""
    from torch.utils.data import DataLoader

    if hasattr(loader.sampler, "set_epoch"):
        loader.batch_sampler.set_epoch = loader.sampler.set_epoch
    names = ["num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"]
    names += ["generator", "prefetch_factor", "persistent_workers"]
    settings = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    return DataLoader(loader.dataset, sampler=loader.batch_sampler, batch_size=None, **settings)'''

NEXT_BATCH = '''\
def _next_batch(loader):
    """Return the next batch of an iterator that is kept, and started again when it ends."""
    for batch in getattr(loader, "_kept_batches", ()):
        return batch
    loader._kept_batches = (batch for batch in loader)
    return next(loader._kept_batches)'''

ON_THREAD = '''\
def _on_thread(batches):
    """Yield the batches, while a thread loads the next one during the step."""
    import atexit, queue, sys, threading

    batches, asks, answers = iter(batches), queue.SimpleQueue(), queue.SimpleQueue()
    cuda = sys.modules.get("torch.cuda")
    device = cuda.current_device() if cuda and cuda.is_initialized() else None

    def load():
        if device is not None:  # each thread has a current device of its own
            cuda.set_device(device)
        while asks.get():
            try:
                answers.put((next(batches), None))
            except BaseException as error:
                answers.put((None, error))

    def stop():
        atexit.unregister(stop)
        if not sys.is_finalizing():
            asks.put(False)
            thread.join(5)

    thread = threading.Thread(target=load, daemon=True)
    thread.start()
    atexit.register(stop)
    asks.put(True)
    try:
        while True:
            batch, error = answers.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            asks.put(True)
            yield batch
    finally:
        stop()'''

ONE_AHEAD = '''\
def _one_ahead(function, /, *args, **kwargs):
    """Return the call's result, and have a thread make the same call again during the step."""
    import itertools

    call, results = vars(_one_ahead).pop("last", (None, None))
    try:
        is_same = call == (function, args, kwargs)
    except (ValueError, RuntimeError):  # other arrays than last time
        is_same = False
    if not is_same:
        if results is not None:
            results.close()
        results = _on_thread(map(lambda _: function(*args, **kwargs), itertools.count()))
    result = next(results)
    _one_ahead.last = (function, args, kwargs), results
    return result'''
