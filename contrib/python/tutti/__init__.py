"""Collective communication for NumPy, CuPy, JAX and PyTorch arrays.

import numpy, tutti

with tutti.init() as world:
    x = numpy.ones(4)
    world.allreduce(x)

Start it as `tutti run -n 4 python app.py`, or under any launcher that Tutti knows.
"""

from tutti._C import Request, SharedBuffer, Team, start, ticket, version
from tutti._errors import (
    AbortedError,
    ArgumentError,
    ConfigError,
    Error,
    MismatchError,
    NoMemoryError,
    PeerLostError,
    SystemCallError,
    TeamError,
    TimeoutError,
    UnsupportedError,
)
from tutti._events import Event, Observation
from tutti._init import init
from tutti._ops import Op, Reducer
from tutti._requests import wait_all

SUM, PROD, MIN, MAX, AVG, SCALED_SUM = Op.SUM, Op.PROD, Op.MIN, Op.MAX, Op.AVG, Op.SCALED_SUM
LAND, LOR, LXOR, BAND, BOR, BXOR = Op.LAND, Op.LOR, Op.LXOR, Op.BAND, Op.BOR, Op.BXOR

__version__ = version()
__all__ = [
    "AVG",
    "BAND",
    "BOR",
    "BXOR",
    "LAND",
    "LOR",
    "LXOR",
    "MAX",
    "MIN",
    "PROD",
    "SCALED_SUM",
    "SUM",
    "AbortedError",
    "ArgumentError",
    "ConfigError",
    "Error",
    "Event",
    "MismatchError",
    "NoMemoryError",
    "Observation",
    "Op",
    "PeerLostError",
    "Reducer",
    "Request",
    "SharedBuffer",
    "SystemCallError",
    "Team",
    "TeamError",
    "TimeoutError",
    "UnsupportedError",
    "init",
    "start",
    "ticket",
    "version",
    "wait_all",
]
