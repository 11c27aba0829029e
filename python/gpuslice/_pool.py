"""An executor whose workers each have a slice.

Nothing here works out how many workers fit. While calls are waiting, one more worker waits in the
agent's queue, and whenever it is let in, it takes the oldest call and the next worker queues.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from gpuslice import _status
from gpuslice._errors import (
    Error,
    InvalidRequestError,
    NoCapacityError,
    OutOfMemoryError,
    WorkerCrashedError,
    out_of_memory,
)
from gpuslice._options import (
    GpuIds,
    Mode,
    Percent,
    Placement,
    Priority,
    Share,
    Size,
    Time,
    bytes_in,
)
from gpuslice._process import Popen
from gpuslice._transport import Channel, Main, dumps, loads, script

_Result = TypeVar("_Result")

# A worker imports this package as we did. With any other path, a file in its working directory or
# a backport in site-packages could hide a standard module.
_IMPORT_PATH = (
    *(entry for entry in sys.path if isinstance(entry, str)),
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))),
)

_this_thread = threading.local()  # `pool` is the one that it works for, if any


class _Call(NamedTuple):
    future: Future[Any]
    work: tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]


class _RemoteTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


class _NotNeeded(Exception):
    """The calls were cancelled, or taken by other workers, while a worker waited for room."""


class _Worker(Popen):
    _in_a_sweep = True
    compute: float | None = None  # its slice's, once explain() has found it short of memory
    _is_fresh = True
    _earlier_refusals = 0

    def __init__(self, is_needed: Callable[[], bool], options: dict[str, Any]) -> None:
        self._is_needed = is_needed
        self._connection, theirs = socket.socketpair()
        self.channel = Channel(self._connection)
        theirs.setblocking(True)
        program = (
            "import sys; sys.path[:] = sys.argv[1:]; "
            f"from gpuslice._worker import main; main({theirs.fileno()})"
        )
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(self._connection)
            super().__init__(
                [sys.executable, *flags, "-c", program, *_IMPORT_PATH],
                wait=True,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                **options,
            )
            on_failure.pop_all()
        self._reaper = threading.Thread(target=self._reap, name="gpuslice-reaper", daemon=True)
        self._reaper.start()

    def dismiss(self) -> None:
        with contextlib.suppress(EOFError):
            self.channel.send(b"")
        self._reaper.join()
        self._connection.close()

    def begin_call(self) -> None:
        """What earlier calls were refused, and recovered from, is not to be blamed on this one."""
        if not self._is_fresh:
            with contextlib.suppress(Error):
                if own := _status.newest_named(self.name):
                    self._earlier_refusals = sum(gpu.refusals for gpu in own.gpus)
        self._is_fresh = False

    def explain(self, failure: BaseException) -> BaseException:
        """`failure`, or an OutOfMemoryError if the slice had refused an allocation before it."""
        was_stopped = self.returncode in (-signal.SIGTERM, -signal.SIGKILL, -signal.SIGINT)
        if was_stopped or not isinstance(failure, Exception):
            return failure
        with contextlib.suppress(Error):
            own = _status.newest_named(self.name)
            if own and sum(gpu.refusals for gpu in own.gpus) > self._earlier_refusals:
                self.compute = own.gpus[0].compute_limit
                needs = [
                    max(gpu.memory_needed, gpu.memory_peak) for gpu in own.gpus if gpu.memory_needed
                ]
                limit = max(gpu.memory_limit for gpu in own.gpus)
                return out_of_memory(failure, limit, max(needs, default=None))
        return failure

    def _reap(self) -> None:
        self.wait()
        # Its end of the socket may live on in a process that it forked.
        self._connection.shutdown(socket.SHUT_RDWR)

    def _keeps_waiting(self) -> bool:
        if not self._is_needed():
            raise _NotNeeded
        return super()._keeps_waiting()


class Pool(concurrent.futures.Executor):
    """Runs calls in worker processes, each in a slice of its own, as many at once as fit.

    A call that raises, runs out of memory or crashes fails only its own future. The keywords up to
    `suspend_idle` are those of `gpuslice run`.

    Args:
        mode: `isolated` unless given, since under MPS one worker's GPU fault reaches the others.
        placement: `spread` unless given, if there is no limit on compute.
        retry_oom: Whether a call that runs out of memory is made again with more. A size is the
            most that it may have.
        name: The slices are called NAME-1, NAME-2 and so on.
        max_workers: At most so many run at once, even if more fit.
        max_tasks_per_child: How many calls a worker takes before it makes way for a fresh one, or
            None for any number. It always does so after a failure, and when no call is waiting.
        initializer: Called with `initargs` in each worker, before its first call.
    """

    def __init__(
        self,
        *,
        memory: Size | None = None,
        compute: Percent | None = None,
        share: Share | None = None,
        gpus: int | None = None,
        gpu: GpuIds | None = None,
        mode: Mode = "isolated",
        processes: int | None = None,
        burst: bool = False,
        placement: Placement | None = None,
        priority: Priority | None = None,
        suspendable: bool = False,
        suspend_idle: Time | None = None,
        retry_oom: bool | Size = False,
        name: str | None = None,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = 1,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[Any] = (),
    ) -> None:
        script.note_request()
        if any(limit is not None and limit < 1 for limit in (max_workers, max_tasks_per_child)):
            raise InvalidRequestError("max_workers and max_tasks_per_child must be at least 1")
        self._options = dict(
            memory=memory,
            compute=compute,
            share=share,
            gpus=gpus,
            gpu=gpu,
            mode=mode,
            processes=processes,
            burst=burst,
            placement=placement,
            priority=priority,
            suspendable=suspendable,
            suspend_idle=suspend_idle,
        )
        self._most_memory = (
            sys.maxsize if retry_oom is True else bytes_in(retry_oom) if retry_oom else 0
        )
        self._names = map(
            lambda number: name and f"{name}-{number}", itertools.count(1)
        )  # for any thread
        self._max_workers = max_workers or sys.maxsize
        self._max_calls = max_tasks_per_child or sys.maxsize
        self._main = Main.current()
        self._initializer = dumps((initializer, tuple(initargs), {}), self._main)

        self._changed = threading.Condition()  # guards all that follows
        self._calls: collections.deque[_Call] = collections.deque()
        self._workers: set[_Worker] = set()
        self._stand_ins: set[_Worker] = set()  # Each makes again the call of one of those.
        self._hiring = False
        self._closed = False
        self._abandoned = False

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._changed:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not self._hiring:
                threading.Thread(target=self._hire, name="gpuslice-pool", daemon=False).start()
                self._hiring = True
            self._calls.append(_Call(future, (fn, args, kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._closed = True
            unwanted = list(self._calls) if cancel_futures else []
        for call in unwanted:
            call.future.cancel()
        if getattr(_this_thread, "pool", None) is self:
            return  # A future's callback would be waiting for itself.
        with self._changed:
            self._changed.wait_for(lambda: not wait or not (self._hiring or self._workers))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Waits for every call, unless the program is being interrupted or told to exit."""
        try:
            if kind is None or issubclass(kind, Exception):
                self.shutdown()
        finally:  # Nothing is left, unless an interrupt came before or during that.
            self.shutdown(wait=False, cancel_futures=True)
            with self._changed:
                self._abandoned = True
                running = [*self._workers, *self._stand_ins]
            for worker in running:
                worker._end()
            self.shutdown()

    def _has_calls(self) -> bool:
        with self._changed:
            while self._calls and self._calls[0].future.cancelled():
                self._calls.popleft().future.set_running_or_notify_cancel()
            return bool(self._calls)

    def _take(self) -> _Call | None:
        with self._changed:
            while self._calls:
                call = self._calls.popleft()
                if call.future.set_running_or_notify_cancel():
                    return call
        return None

    def _hire(self) -> None:
        """Starts workers, one after another, for as long as calls are waiting."""
        _this_thread.pool = self
        while True:
            with self._changed:
                self._changed.wait_for(lambda: len(self._workers) < self._max_workers)
                if not self._has_calls():
                    self._hiring = False
                    self._changed.notify_all()
                    return
            try:
                worker = _Worker(self._has_calls, {**self._options, "name": next(self._names)})
            except _NotNeeded:
                continue
            except Exception as error:
                if call := self._take():
                    call.future.set_exception(error)
                continue
            with self._changed:
                self._workers.add(worker)
                arguments = (worker, self._take())
            try:
                threading.Thread(target=self._employ, args=arguments, name=worker.name).start()
            except RuntimeError:  # There are no threads to be had.
                self._employ(*arguments)

    def _employ(self, worker: _Worker, call: _Call | None) -> None:
        _this_thread.pool = self
        try:
            self._brief(worker)
            made = 0
            while call is not None:
                if (failure := self._make(call, worker)) is not None:
                    self._recover(call, failure, worker)
                    return
                made += 1
                call = self._take() if made < self._max_calls else None
            worker.dismiss()
        finally:
            with self._changed:
                self._workers.remove(worker)
                self._changed.notify_all()

    def _brief(self, worker: _Worker) -> None:
        with contextlib.suppress(EOFError):  # The first call finds out, and reports it.
            worker.channel.send(dumps((sys.path, sys.argv, self._main), self._main))
            worker.channel.send(self._initializer)

    def _make(self, call: _Call, worker: _Worker) -> BaseException | None:
        """Gives the call's future its result, or else returns why not."""
        try:
            worker.begin_call()
            request = dumps(call.work, self._main)
            try:
                worker.channel.send(request)
                trace, reply = worker.channel.receive(), worker.channel.receive()
            except EOFError:
                raise WorkerCrashedError(worker.wait()) from None
            outcome = loads(reply)
            if trace:
                raise outcome from _RemoteTraceback(f"in {worker.name}:\n{trace.decode()}")
        except BaseException as error:
            return worker.explain(error)
        call.future.set_result(outcome)
        return None

    def _recover(self, call: _Call, failure: BaseException, worker: _Worker) -> None:
        """Settles the future of a call that has failed, and dismisses its worker."""
        sizes = self._larger_sizes(failure)
        if not sizes:
            call.future.set_exception(failure)
        worker.dismiss()
        for size in sizes:
            logging.getLogger("gpuslice").info(
                "%s ran out of memory; trying %dM", worker.name, size >> 20
            )
            options = {
                **self._options,
                "share": None,
                "memory": f"{size}B",
                "compute": worker.compute,
            }
            try:
                stand_in = _Worker(
                    lambda: not self._abandoned, {**options, "name": next(self._names)}
                )
            except (InvalidRequestError, NoCapacityError):
                continue  # So much will never be granted, as under a limit on the user.
            except Exception:
                break
            return self._retry(call, stand_in, is_last=size != sizes[0])
        if sizes:
            call.future.set_exception(failure)

    def _retry(self, call: _Call, stand_in: _Worker, is_last: bool) -> None:
        with self._changed:
            self._stand_ins.add(stand_in)
            is_too_late = self._abandoned
        try:
            if is_too_late:
                stand_in._end()
            self._brief(stand_in)
            failure = self._make(call, stand_in)
            if failure is not None and not is_last:
                return self._recover(call, failure, stand_in)
            if failure is not None:
                call.future.set_exception(failure)
            stand_in.dismiss()
        finally:
            with self._changed:
                self._stand_ins.remove(stand_in)

    def _larger_sizes(self, failure: BaseException) -> list[int]:
        """What to ask for, and then to settle for, by the rule of `gpuslice batch --retry-oom`."""
        if not self._most_memory or not isinstance(failure, OutOfMemoryError):
            return []
        most = self._most_memory
        with contextlib.suppress(Error):
            sizes_by_service = (
                (gpu.healthy and gpu.drained is None, gpu.memory_usable) for gpu in _status.gpus()
            )
            most = min(most, max(sizes_by_service)[1])
        least = max(failure.memory_needed or 0, failure.memory_limit + (1 << 20))
        if least > most:
            return []
        margin = min(max(2 * failure.memory_limit, least + least // 4), most) - least
        sizes = [least + margin]
        while margin:
            margin = margin // 2 if margin >= 256 << 20 else 0
            sizes.append(least + margin)
        return sizes
