"""Commands in slices. The child is `gpuslice run`, which becomes the command."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import select
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Union

from gpuslice import _commands, _library, _status
from gpuslice._errors import Error, NotFoundError, describe_end, error_for
from gpuslice._options import (
    GpuIds,
    Mode,
    Percent,
    Placement,
    Priority,
    Share,
    Size,
    Time,
    Wait,
    spell,
)
from gpuslice._transport import script

_Word = Union[str, bytes, "os.PathLike[str]", "os.PathLike[bytes]"]
Command = Union[_Word, Sequence[_Word]]


def _command_line(args: Command, shell: bool, executable: _Word | None) -> list[_Word]:
    words = [args] if isinstance(args, (str, bytes, os.PathLike)) else list(args)
    if shell:
        return [executable or "/bin/sh", "-c", *words]
    if executable is not None:
        raise TypeError("`executable` needs shell=True; otherwise put the program first in `args`")
    return words


def _environment(env: Any) -> Any:
    """`env` is the command's, and has no say in which agent is asked or how one is started."""
    if env is None:
        return None
    _status.status()
    ours = ("GPUSLICE_STATE_DIR", "GPUSLICE_SLICE")
    inherited = {name: os.environ[name] for name in ours if name in os.environ}
    return {**inherited, **{os.fsdecode(name): value for name, value in env.items()}}


class Popen(subprocess.Popen):  # type: ignore[type-arg]
    """`subprocess.Popen`, in a slice. The keywords before `options` are those of `gpuslice run`.

    It returns once the command has started, so with `wait` it blocks until there is room. If there
    is no slice it raises `gpuslice.Error`, so every `returncode` is the command's own. With
    `detach`, the child is only what starts the job, and exits with 0 once that has started.
    """

    name: str
    """The slice's, as `slices()` lists it."""

    _in_a_sweep = False

    def __init__(
        self,
        args: Command,
        *,
        memory: Size | None = None,
        compute: Percent | None = None,
        share: Share | None = None,
        gpus: int | None = None,
        gpu: GpuIds | None = None,
        mode: Mode | None = None,
        processes: int | None = None,
        burst: bool = False,
        placement: Placement | None = None,
        priority: Priority | None = None,
        suspendable: bool = False,
        suspend_idle: Time | None = None,
        name: str | None = None,
        keep: Time | None = None,
        detach: bool = False,
        wait: Wait = False,
        **options: Any,
    ) -> None:
        script.note_request()
        wanted = spell(
            memory=memory,
            compute=compute,
            share=share,
            gpus=gpus,
            gpu=gpu,
            mode=mode,
            processes=processes,
            burst=bool(burst),
            placement=placement,
            priority=priority,
            suspendable=suspendable,
            suspend_idle=suspend_idle,
            name=name,
            keep=keep,
            detach=detach,
            wait=wait,
            sweep=self._in_a_sweep,
        )
        self._is_detached = detach
        command = _command_line(args, options.pop("shell", False), options.pop("executable", None))
        options["env"] = _environment(options.get("env"))
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as report:
            self._start([*wanted, "--", *command], writer, options)
            self.args = args
            try:
                self._follow(report.fileno(), command)
            except BaseException:
                self.kill()
                self.__exit__(None, None, None)
                raise

    def stop(self) -> None:
        """Ends the job without harming its neighbours, as `gpuslice stop` does, and reaps it."""
        if self._is_detached:
            with contextlib.suppress(NotFoundError):
                _commands.stop(self.name)
        elif self.poll() is None:  # Once it has ended, its name may be another job's.
            try:
                _commands.stop(self.name)
            except Error:
                if self.poll() is None:
                    raise
        self.wait()

    def _end(self) -> None:
        try:
            with contextlib.suppress(Error):
                self.stop()
        finally:
            self.kill()

    def _start(self, arguments: list[_Word], writer: int, options: dict[str, Any]) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, writer)
            report = fcntl.fcntl(writer, fcntl.F_DUPFD_CLOEXEC, 3)  # clear of the child's streams
            stack.callback(os.close, report)
            if options.get("close_fds", True) or options.get("pass_fds"):
                options["pass_fds"] = (*options.get("pass_fds", ()), report)
            else:
                os.set_inheritable(report, True)
            super().__init__([_library.PROGRAM, "run", f"--report={report}", *arguments], **options)

    def _follow(self, report: int, command: list[_Word]) -> None:
        granted = False
        for line in _lines(report, self._keeps_waiting):
            event, number, text = line.split(" ", 2)
            if event == "waiting":
                logging.getLogger("gpuslice").info("waiting: %s", text)
            elif event == "granted":
                self.name, granted = text, True
            elif event == "errno":
                raise OSError(int(number), os.strerror(int(number)), os.fspath(command[0]))
            elif event == "failed":
                raise error_for(int(number), text)
        if not granted:
            raise Error(f"gpuslice run {describe_end(self.wait())} before the command started")

    def _keeps_waiting(self) -> bool:
        # The report's end would say so too, unless another thread forked while it was open.
        return self.poll() is None


def _lines(descriptor: int, more_may_come: Callable[[], bool]) -> Iterator[str]:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    pending = b""
    while True:
        if poller.poll(100):
            if not (chunk := os.read(descriptor, 65536)):
                return
            *lines, pending = (pending + chunk).split(b"\n")
            yield from (line.decode() for line in lines)
        elif not more_may_come() and not poller.poll(0):
            return


def run(
    args: Command,
    *,
    memory: Size | None = None,
    compute: Percent | None = None,
    share: Share | None = None,
    gpus: int | None = None,
    gpu: GpuIds | None = None,
    mode: Mode | None = None,
    processes: int | None = None,
    burst: bool = False,
    placement: Placement | None = None,
    priority: Priority | None = None,
    suspendable: bool = False,
    suspend_idle: Time | None = None,
    name: str | None = None,
    keep: Time | None = None,
    detach: bool = False,
    wait: Wait = False,
    input: str | bytes | None = None,
    capture_output: bool = False,
    timeout: float | None = None,
    check: bool = False,
    **options: Any,
) -> subprocess.CompletedProcess[Any]:
    """`subprocess.run`, in a slice: see `Popen`. `timeout` counts from the command's start."""
    for stream, piped in (
        ("stdin", input is not None),
        ("stdout", capture_output),
        ("stderr", capture_output),
    ):
        if piped and options.get(stream) is not None:
            raise ValueError(f"{stream} cannot be given with input or capture_output")
        if piped:
            options[stream] = subprocess.PIPE
    with Popen(
        args,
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
        name=name,
        keep=keep,
        detach=detach,
        wait=wait,
        **options,
    ) as process:
        try:
            out, err = process.communicate(input, timeout)
        except BaseException:
            process._end()
            raise
    completed = subprocess.CompletedProcess(args, process.returncode, out, err)
    if check:
        completed.check_returncode()
    return completed
