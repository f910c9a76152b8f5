"""Coordinates the processes of one job, as started by `torchrun` or `accelerate launch`.

Every process runs the same code. Work that must happen only once goes through `on_first`: rank 0 does it, while
the others wait or act as its workers. An error in any process is raised in all of them, so that none hangs.
With a single process, these functions just call the work, and torch is not imported.
"""

import atexit
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from lmbase.errors import InputError, TrainingError, UserCodeError, first_line
from lmbase.patching import patched

Result = TypeVar("Result")
WorkerFunctions = Mapping[str, Callable[[Any], Any]]
_STEP_TIMEOUT, _WAIT_TIMEOUT = timedelta(minutes=30), timedelta(days=7)
_LOST = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


@dataclass
class _GroupState:
    group: Any = None  # on gloo: a long wait there holds no GPU, and ends when a process dies
    is_alone: bool = False
    workers: int = 0
    has_failed: bool = False


class _Outcome(NamedTuple):
    result: Any = None
    error: Exception | None = None


_state = _GroupState()


def is_first() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def _distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def count() -> int:
    """The number of processes that are running this code together. It is 1 inside `on_first`."""
    return int(dist.get_world_size()) if (dist := _distributed()) and not _state.is_alone else 1


def rank() -> int:
    return int(_distributed().get_rank()) if count() > 1 else 0


@contextmanager
def joined() -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and _state.group is None:
        _join()
    try:
        yield
    except Exception as error:
        _state.has_failed = True
        if count() > 1 and isinstance(error, RuntimeError) and _LOST.search(str(error)):
            raise OSError("Another process of this job has ended. Run the same command to resume.") from error
        raise


def _join() -> None:
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        gpus, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", "0"))
        if gpus and local >= gpus:
            raise InputError(
                f"More processes were started than this machine has GPUs ({gpus}). Start one process per GPU, "
                "or set CUDA_VISIBLE_DEVICES to an empty string to use the CPU."
            )
        if gpus:
            torch.cuda.set_device(local)
        dist.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_STEP_TIMEOUT)

        @atexit.register
        def leave() -> None:
            # After an error, NCCL would wait for processes that are waiting for this one.
            if dist.is_initialized() and not (gpus and _state.has_failed):
                dist.destroy_process_group()

    _state.group = dist.new_group(backend="gloo", timeout=_WAIT_TIMEOUT)


def gather(value: Result) -> list[Result]:
    """All-gather: every process receives the list of all processes' values."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    _distributed().all_gather_object(values, value, _state.group)
    return values


def _scatter(values: list[Any] | None) -> Any:
    received = [None]
    _distributed().scatter_object_list(received, values, 0, _state.group)
    return received[0]


def _attempt(work: Callable[..., Any], *arguments: Any) -> _Outcome:
    try:
        return _Outcome(work(*arguments))
    except Exception as error:
        return _Outcome(error=error)


def _portable(outcome: _Outcome) -> _Outcome:
    """Replaces the error with one that can be pickled and that names this process."""
    if outcome.error is None:
        return outcome
    prefix = f"Process {_distributed().get_rank()}: "
    for kind in (UserCodeError, InputError, TrainingError, OSError):
        if isinstance(outcome.error, kind):
            return _Outcome(error=kind(prefix + str(outcome.error)))
    return _Outcome(error=OSError(f"{prefix}{type(outcome.error).__name__}: {first_line(outcome.error)}"))


def on_each(work: Callable[[], Result]) -> Result:
    """Every process does the work, and if one fails, all do."""
    if count() == 1:
        return work()
    own = _attempt(work)
    for outcome in (own, *gather(_portable(own._replace(result=None)))):
        if outcome.error:
            raise outcome.error
    result: Result = own.result
    return result


def on_first(work: Callable[[], Result], worker_functions: WorkerFunctions | None = None) -> Result | None:
    """Rank 0 does the work as if it were alone. The others return None, and serve its calls to `spread`."""
    if (total := count()) == 1:
        return work()
    if rank() == 0:
        with _alone(workers=total - 1 if worker_functions else 0):
            own = _attempt(work)
        _scatter([_portable(own._replace(result=None))] * total)
    else:
        while not isinstance(own := _scatter(None), _Outcome):
            with _alone():
                done = _attempt((worker_functions or {})[own[0]], own[1]) if own else _Outcome()
            _distributed().gather_object(_portable(done), None, 0, _state.group)
    if own.error:
        raise own.error
    result: Result | None = own.result
    return result


def in_all(work: Callable[[], Result]) -> Result:
    """For work that has collective operations. Unlike in `on_each`, a process that fails raises at once."""
    return work()


def from_first(work: Callable[[], Result]) -> Result:
    """`on_first`, with the result for every process."""
    result: Any = gather(on_first(work))[0]
    return result  # type: ignore[no-any-return]


def worker_count() -> int:
    """How many items `spread` takes at once."""
    return 1 + _state.workers


def spread(name: str, work: Callable[[Any], Result], items: Sequence[Any]) -> list[Result]:
    """Runs `work` on the first item here, and the worker function `name` on each other item in another process."""
    if len(items) == 1:
        return [work(items[0])]
    _scatter([None, *((name, item) for item in items[1:]), *[None] * (worker_count() - len(items))])
    own, others = _attempt(work, items[0]), [_Outcome()] * worker_count()
    _distributed().gather_object(None, others, 0, _state.group)
    outcomes = [own, *others[1 : len(items)]]
    for outcome in outcomes:
        if outcome.error:
            raise outcome.error
    return [outcome.result for outcome in outcomes]


@contextmanager
def _alone(workers: int = 0) -> Iterator[None]:
    """Makes this process look like the only one, also to accelerate and so to transformers' `Trainer`."""
    library = sys.modules.get("accelerate.state")
    shared = library.PartialState._shared_state if library else {}
    before = dict(shared)
    if library and shared:
        shared.update(num_processes=1, process_index=0, local_process_index=0)
        shared.update(distributed_type=library.DistributedType.NO)
    try:
        with patched(_state, is_alone=True, workers=workers):
            yield
    finally:
        if before:
            shared.clear()
            shared.update(before)
