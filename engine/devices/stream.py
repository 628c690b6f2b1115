"""A thread that runs jobs in order, as a GPU's stream does.

Between two jobs the cores stand idle and their caches are cold, so it uses bare locks: futures take several times as
long there.
"""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from spillgate.engine.devices.base import Wait


class _Job:
    __slots__ = "error", "unfinished", "unstarted", "work"

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.error: BaseException | None = None
        self.unstarted, self.unfinished = threading.Lock(), threading.Lock()
        self.unstarted.acquire()
        self.unfinished.acquire()

    def wait(self) -> None:
        with self.unfinished:
            if self.error:
                raise self.error


class Stream:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._last_unfinished = threading.Lock()
        thread = threading.Thread(target=_run, args=(self._jobs,), name="spillgate-stream", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self._jobs, thread)  # at exit too, as no kernel may outlive Python

    def submit(self, work: Callable[[], None]) -> Wait:
        """An idle stream is handed the GIL at once. Else its kernels would wait for whatever the caller does next."""
        if not self.close.alive:
            raise RuntimeError("the stream is closed")
        job, is_idle = _Job(work), not self._last_unfinished.locked()
        self._last_unfinished = job.unfinished
        self._jobs.put(job)
        if is_idle:
            job.unstarted.acquire()
        return job.wait


def _run(jobs: "SimpleQueue[_Job | None]") -> None:
    while job := jobs.get():
        job.unstarted.release()
        try:
            assert job.work
            job.work()
        except BaseException as error:
            job.error = error
        job.work = None  # it may hold memory that its owner is about to free
        job.unfinished.release()
        del job


def _stop(jobs: "SimpleQueue[_Job | None]", thread: threading.Thread) -> None:
    jobs.put(None)
    if thread is not threading.current_thread():  # a garbage collection may run on any
        thread.join()
