"""What the tests of launchers share."""

TWICE = """
    import ctypes
    again = ctypes.c_void_p()
    assert lib.tutti_init(None, ctypes.byref(again)) == 0, lib.tutti_last_error()
    allreduce(1000, again)
    lib.tutti_team_destroy(again)
    os.write(1, f"rank {rank}: the sum is {size}\\n".encode())
"""


def sums(done, ranks):
    return sorted(done.stdout.splitlines()) == [
        f"rank {r}: the sum is {ranks}" for r in range(ranks)
    ]


def example(shell):
    return shell.compile("examples/allreduce.c", "allreduce")


# Within the `network` fixture: no host's name resolves any more.
FORGET_NAMES = """
    echo 127.0.0.1 localhost >hosts; mount --bind hosts /etc/hosts
    echo hosts: files >nsswitch; mount --bind nsswitch /etc/nsswitch.conf
"""
