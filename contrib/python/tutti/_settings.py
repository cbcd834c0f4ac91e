"""Python values as the text of settings."""

import math
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

from tutti._errors import ConfigError

if TYPE_CHECKING:
    from tutti._C import Team

Value = str | int | float | timedelta | os.PathLike[str]
Order = bool | Literal["tree"]
Compression = Literal["none", "bfloat16", "int8", "mxfp8"]


def seconds_of(value: object) -> float | None:
    return value.total_seconds() if isinstance(value, timedelta) else None


def text_of(value: Value) -> str:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool):
        return "y" if value else "n"
    if isinstance(value, float):
        return "never" if value == math.inf else f"{value:.9f}".rstrip("0").rstrip(".")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def lines_of(settings: Mapping[str, Value | None]) -> str:
    """As in a settings file. The quotes keep a value's blanks and any #."""
    lines = []
    for name, value in settings.items():
        if value is None:
            continue
        text = text_of(value)
        quote = "'" if '"' in text else '"'
        if not name.isidentifier() or any(character in text for character in f"\n\r\0{quote}"):
            raise ConfigError(f"init: the setting {name!r} cannot be written as a line NAME=value")
        lines.append(f"{name.upper()}={quote}{text}{quote}\n")
    return "".join(lines)


def set(
    self: "Team",
    *,
    name: str | None = None,
    description: str | None = None,
    timeout: float | str | timedelta | None = None,
    cuda_stream_priority: Literal["high", "normal"] | None = None,
    reproducible: Order | None = None,
    compression: Compression | None = None,
) -> None:
    """Changes these on this rank. Teams made from this one afterwards inherit the last four.

    All ranks must have the same `reproducible` and `compression` at each reduction.
    """
    given = {
        "NAME": name,
        "DESCRIPTION": description,
        "TIMEOUT": timeout,
        "CUDA_STREAM_PRIORITY": cuda_stream_priority,
        "REPRODUCIBLE": reproducible,
        "COMPRESSION": compression,
    }
    for key, value in given.items():
        if value is not None:
            self._set(key, text_of(value))
