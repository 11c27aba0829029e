"""Keywords, spelled as the options of `gpuslice run`, which is what checks them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, Union

from gpuslice._errors import InvalidRequestError

Size = str
Percent = Union[int, float, str]
Share = Union[str, float, Fraction]
GpuList = Union[str, Sequence[Union[int, str]]]
GpuIds = Union[int, GpuList]
Mode = Literal["auto", "overlap", "isolated"]
Placement = Literal["pack", "spread"]
Priority = Literal["low", "normal", "high"]
Time = Union[float, str]  # A number is seconds.
Wait = Union[bool, Time]

_TIMES = ("grace", "keep", "since", "suspend_idle", "wait")


def gpu_list(ids: GpuIds | None) -> str | None:
    if ids is None:
        return None
    return str(ids) if isinstance(ids, (int, str)) else ",".join(map(str, ids))


def spell(*, share: Share | None = None, gpu: GpuIds | None = None, **plain: object) -> list[str]:
    """True is a bare flag, and None and False are left out."""
    if isinstance(share, float) and 0 < share <= 1:
        share = Fraction(share).limit_denominator(1_000_000)  # so that three of 1 / 3 make a whole
    if isinstance(plain.get("gpus"), (list, tuple)):
        raise InvalidRequestError("gpus= is how many GPUs to take; name them with gpu=")
    options = []
    for name, value in {**plain, "share": share, "gpu": gpu_list(gpu)}.items():
        if name in _TIMES and not isinstance(value, (bool, str, type(None))):
            value = value == float("inf") or f"{float(value) * 1000:.0f}ms"  # type: ignore[arg-type]
        if value is not None and value is not False:
            options.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
    return options


def bytes_in(size: Size) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:b|([kmgt])i?b?)", str(size).strip().lower())
    if match is None:
        raise InvalidRequestError(f"{size!r} is not a size; write it as 512M or 1.5G")
    return int(Fraction(match[1]) * 1024 ** (" kmgt".index(match[2] or " ")))
