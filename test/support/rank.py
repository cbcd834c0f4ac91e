"""Joins the job when imported, and has just enough of tutti.h for the tests' ranks."""

import atexit
import ctypes
import os
from ctypes import byref, c_char_p, c_double, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from time import sleep

__all__ = ["Path", "allreduce", "barrier", "dump", "lib", "os", "rank", "recv", "sleep", "split"]
__all__ += ["send", "show_stack", "size", "world"]

FLOAT32, SUM = 12, 100


class How(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("request", c_void_p),
        ("flags", c_uint),
        ("memory", c_int),
        ("stream", c_void_p),
        ("timeout", c_double),
        ("scale", c_double),
        ("reducer", c_void_p),
        ("source", c_void_p),
        ("label", c_char_p),
    )


def how(label=None, request=None):
    return byref(How(ctypes.sizeof(How), request, label=label))


def must(status):
    if status != 0:
        raise SystemExit(lib.tutti_last_error().decode(errors="replace"))


lib = ctypes.CDLL(os.environ["LIBRARY_UNDER_TEST"])
lib.tutti_last_error.restype = c_char_p
world = c_void_p()
must(lib.tutti_init(None, byref(world)))
atexit.register(lib.tutti_team_destroy, world)
rank, size = lib.tutti_rank(world), lib.tutti_size(world)
writers = []


def allreduce(count=1, team=world, label=None, blocking=True):
    values = (ctypes.c_float * count)(*[1] * count)
    request = c_void_p()
    call = how(label, None if blocking else ctypes.addressof(request))
    must(lib.tutti_allreduce(team, values, values, c_size_t(count), FLOAT32, SUM, call))
    if not blocking:
        must(lib.tutti_wait(request))
        must(lib.tutti_request_free(request))
    assert values[count - 1] == lib.tutti_size(team)


def barrier(team=world):
    must(lib.tutti_barrier(team, None))


def send(peer, tag=0):
    must(lib.tutti_send(world, None, c_size_t(0), FLOAT32, peer, tag, None))


def recv(peer, tag=0):
    must(lib.tutti_recv(world, None, c_size_t(0), FLOAT32, peer, tag, None))


def split(color, name):
    team = c_void_p()
    must(lib.tutti_team_split(world, color, 0, byref(team), how(name)))
    return team


def show_stack(text):
    """Sets a stack writer that writes those bytes."""

    @ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_void_p)
    def write(buffer, capacity, _):
        ctypes.memmove(buffer, text + b"\0", min(len(text) + 1, capacity))

    writers.append(write)
    must(lib.tutti_set_stack_writer(world, write, None))


def dump():
    must(lib.tutti_dump(world, None))
