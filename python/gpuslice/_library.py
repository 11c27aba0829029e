"""The bundled programs, and libgpuslice as include/gpuslice.h declares it."""

from __future__ import annotations

import ctypes
import logging
import operator
import os
import re
import subprocess
import sys
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from typing import Any

from gpuslice._errors import Error, InvalidRequestError, describe_end, error_for


def _bundled(path: str) -> str:
    # An editable install has its sources in one directory and what was built in another.
    for directory in sys.modules["gpuslice"].__path__:
        if os.path.exists(found := os.path.join(directory, path)):
            return str(os.path.abspath(found))
    raise ImportError(f"this gpuslice package has no {path}; install it with `pip install .`")


PROGRAM = _bundled("bin/gpuslice")


class MpsOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("gpus", c_char_p),
        ("pipe_directory", c_char_p),
        ("log_directory", c_char_p),
        ("thread_percentage", c_double),
    )


_library = ctypes.CDLL(_bundled("lib/libgpuslice.so.1"))
_library.gpuslice_version.restype = c_char_p
_library.gpuslice_last_error.restype = c_char_p
_library.gpuslice_mps_variables.restype = POINTER(c_char_p)


def call(function: str, *arguments: Any) -> None:
    """Calls gpuslice_FUNCTION, with other threads free to run, and raises its failure."""
    if code := getattr(_library, f"gpuslice_{function}")(*arguments):
        raise error_for(code, _library.gpuslice_last_error().decode())


def call_for_int(function: str, *arguments: Any) -> int:
    result = c_int()
    call(function, *arguments, byref(result))
    return result.value


def call_for_bytes(function: str, *arguments: Any) -> bytes:
    result = c_void_p()
    call(function, *arguments, byref(result))
    try:
        return ctypes.string_at(result)
    finally:
        _library.gpuslice_free(result)


def start_command(name: str, options: list[str], *arguments: str) -> subprocess.Popen[bytes]:
    """Starts `gpuslice NAME`, for what the C API lacks."""
    for argument in arguments:
        c_text(argument)
    command = [
        PROGRAM,
        name,
        "--coded-errors",
        *options,
        *(["--", *arguments] if arguments else []),
    ]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)


def finish_command(process: subprocess.Popen[bytes]) -> str:
    """Gives the rest of its output, or raises its failure."""
    with process:
        try:
            out, err = process.communicate()
        finally:
            process.kill()
    remarks = err.decode(errors="replace").splitlines()
    for remark in remarks:
        if failure := re.fullmatch(r"failed (\d+) (.*)", remark):
            raise error_for(int(failure[1]), failure[2])
        logging.getLogger("gpuslice").warning("%s", remark.removeprefix("gpuslice: "))
    if process.returncode != 0:
        raise Error(f"gpuslice {describe_end(process.returncode)}")
    return out.decode(errors="replace")


def command(name: str, options: list[str], *arguments: str) -> str:
    return finish_command(start_command(name, options, *arguments))


def version() -> str:
    return str(_library.gpuslice_version().decode())


def variables_of(rank: c_void_p) -> dict[str, str]:
    variables: dict[str, str] = {}
    entries = _library.gpuslice_mps_variables(rank)
    while entry := entries[len(variables)]:
        name, _, value = os.fsdecode(entry).partition("=")
        variables[name] = value
    return variables


def c_text(text: str | os.PathLike[str] | None) -> bytes | None:
    if text is None:
        return None
    if b"\0" in (encoded := os.fsencode(text)):
        raise InvalidRequestError(f"{text!r} contains a null character")
    return encoded


def c_number(what: str, number: int, least: int, most: int = 2**31 - 1) -> int:
    """Checked here, since ctypes would wrap it round and the C API gives 0 and -1 meanings."""
    if not least <= operator.index(number) <= most:
        raise InvalidRequestError(f"{what} must be from {least} to {most}, not {number}")
    return int(number)


def c_percentage(percentage: float) -> float:
    if not 1 <= percentage <= 100:
        raise InvalidRequestError(
            f"an MPS thread percentage must be from 1 to 100, not {percentage}"
        )
    return float(percentage)
