"""Worker processes that may crash or hang without taking a run down with them."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

Job = TypeVar("Job")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Workers are forked from one process that has imported these. None is a compiler, whose import belongs to its start.
PRELOADED = ["torch._dynamo", "torchvision", "timm"]
if not find_spec("torchao"):  # transformers would import it, and it starts CUDA, which does not survive a fork
    PRELOADED += ["transformers.models.bert.modeling_bert", "transformers.models.llama.modeling_llama"]


@dataclass(frozen=True)
class Failure:
    """What a call returns when it raised, crashed or ran out of time."""

    summary: str
    trace: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        summary = " ".join(f"{type(error).__name__}: {error}".split())[:240]
        return cls(summary, "".join(traceback.format_exception(error))[-3000:])


def gpu_is_usable() -> bool:
    """False after an illegal access or a device-side assertion, which spoil every later CUDA call of the process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    from torch._inductor import config

    os.environ.update(environment)
    config.compile_threads = int(environment["TORCHINDUCTOR_COMPILE_THREADS"])  # it was read on import
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*args)
        except Exception as error:
            result = Failure.of(error)
        pipe.send((result, gpu_is_usable()))


class Worker:
    """A process that runs module-level functions, and so keeps whatever they leave in their modules."""

    def __init__(self, environment: dict[str, str]) -> None:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # torch's other way to count GPUs does not survive a fork
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, environment))
        self.process.start()
        theirs.close()
        self.alive = True

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        try:
            self.pipe.send((function, args))
        except OSError:
            self.stop()

    def result(self, seconds: float) -> Any:
        """The answer to the last `submit`, or a `Failure`."""
        try:
            answer = self.pipe.recv() if self.pipe.poll(max(seconds, 0)) else (Failure("ran out of time"), False)
        except (EOFError, OSError):
            self.process.join(1)
            answer = Failure(f"the process died with status {self.process.exitcode}"), False
        result, usable = answer
        if not usable:
            self.stop()
        return result

    def call(self, function: Callable[..., Any], *args: Any, seconds: float = 60) -> Any:
        self.submit(function, *args)
        return self.result(seconds)

    def stop(self) -> None:
        self.alive = False
        self.process.kill()
        self.pipe.close()


class Pool:
    """Starts workers with empty compile caches, and stops them all at the end of a `with` block."""

    def __init__(self, compile_threads: int = 1, share_caches: bool = False) -> None:
        self.workers: list[Worker] = []
        self.compile_threads, self.share_caches = compile_threads, share_caches
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.process.join()
        self.folder.cleanup()

    @property
    def alive(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.alive]

    def start(self, caches: str | None = None) -> Worker:
        """A new worker. Those started with the same name for `caches` share them."""
        caches = caches or ("all" if self.share_caches else str(len(self.workers)))
        environment = {
            f"{name}_CACHE_DIR": os.path.join(self.folder.name, caches, name)
            for name in ("TORCHINDUCTOR", "TRITON", "FXPASSES")
        }
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = str(self.compile_threads)
        environment["TUNING_LOCK"] = os.path.join(self.folder.name, "tuning.lock")
        self.workers.append(Worker(environment))
        return self.workers[-1]

    def spread(
        self,
        function: Callable[[Job], Any],
        jobs: deque[Job],
        at_once: int,
        patience: float,
        *,
        reuse: bool = True,
        deadline: float = float("inf"),
    ) -> Iterator[tuple[Job, Worker, Any]]:
        """Yields each job with the worker that ran it and its result, as they finish.

        The caller may add to `jobs` meanwhile. A job fails after `patience` seconds; at `deadline`, on the monotonic
        clock, all that are left are dropped. Without `reuse`, each job gets a new process.
        """
        busy: dict[Worker, tuple[Job, float]] = {}
        while (jobs or busy) and time.monotonic() < deadline:
            while jobs and len(busy) < at_once:
                idle = [worker for worker in self.alive if reuse and worker not in busy]
                worker, job = idle[0] if idle else self.start(), jobs.popleft()
                worker.submit(function, job)
                busy[worker] = job, time.monotonic() + patience
            ready = wait([worker.pipe for worker in busy if worker.alive], timeout=0.2)
            for worker, (job, due) in list(busy.items()):
                if worker.pipe in ready or not worker.alive or time.monotonic() > due:
                    del busy[worker]
                    yield job, worker, worker.result(0)
        for worker in busy:
            worker.stop()


def take_turns(
    run: Callable[[Job], Any], jobs: Sequence[Job], rounds: int, *, alternate: bool = False
) -> dict[Job, list[Any] | Failure]:
    """Each job's answers from every round. One that fails drops out, and has its `Failure` in their place."""
    answers: dict[Job, list[Any] | Failure] = {job: [] for job in jobs}
    for turn in range(rounds):
        for job in reversed(jobs) if alternate and turn % 2 else jobs:
            if isinstance(earlier := answers[job], list):
                answer = run(job)
                answers[job] = answer if isinstance(answer, Failure) else [*earlier, answer]
    return answers
