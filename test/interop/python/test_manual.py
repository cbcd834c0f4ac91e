"""The manual's examples run, and the type hints describe the extension."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import tutti
from ranks import SOURCE, python, script
from test_cuda import needs

EXAMPLES = re.findall(r"(?ms)^```python\n(.*?)^```$", (SOURCE / "docs/python.md").read_text())


def test_the_manuals_examples_on_the_host():
    on_host = [code for code in EXAMPLES if "cupy" not in code]
    assert len(on_host) >= 4
    for code in on_host:
        script(3, code)


@needs("cupy")
def test_the_manuals_example_on_the_gpu():
    (code,) = (code for code in EXAMPLES if "cupy" in code)
    script(2, code)


def test_kmeans_goes_on_without_a_rank():
    dying = f"""
        import os, runpy, sys, tutti
        def init(init=tutti.init):
            world = init()
            if world.rank == 0:
                world.observe(lambda event: event.label == "step 3" and os._exit(0))
            return world
        tutti.init, sys.argv[1:] = init, ["--steps=8"]
        runpy.run_path({str(SOURCE / "examples/kmeans.py")!r}, run_name="__main__")
        """
    assert script(3, dying).stdout == "2 ranks found [[0.0, 0.0], [5.0, 0.0], [0.0, 5.0]]\n"


def test_the_stub_has_each_method_with_its_parameters():
    stub = ast.parse(Path(tutti.__file__).with_name("_C.pyi").read_text())
    for cls in tutti.Team, tutti.Request, tutti.SharedBuffer:
        (node,) = (node for node in stub.body if getattr(node, "name", "") == cls.__name__)
        stubs = {function.name: function.args for function in node.body if function.name[0] != "_"}
        assert set(stubs) == {name for name in vars(cls) if name[0] != "_"}
        for name, arguments in stubs.items():
            if callable(method := getattr(cls, name)):
                listed = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
                listed += [arguments.kwarg] if arguments.kwarg else []
                assert [one.arg for one in listed] == list(inspect.signature(method).parameters)


def test_a_type_checker_tells_results_from_requests_and_finds_mistakes():
    pytest.importorskip("mypy")
    Path("app.py").write_text(
        """
from typing import assert_type
import tutti

world, x = tutti.init(settings={"progress": "thread"}), bytearray(4)
assert_type(world.recv(x), int)
assert_type(world.recv(x, blocking=False, open_ended=True), tutti.Request[int])
assert_type(world.barrier(persistent=True).start().wait(), None)
assert_type(world.split(0, label="half"), tutti.Team | None)
assert_type(tutti.wait_all([world.agree(1, on_done=print)]), list[bool])
world.allreduce(x, tutti.MAX, out=world.alloc(4), reproducible=True)
world.allreduce(x, reproducible="tree", compression="none")
world.set(reproducible=False, compression="int8")
world.allreduce(x, compression="int4")  # type: ignore[call-overload]
world.allreduce([1])  # type: ignore[call-overload]
world.allreduce(x, "total")  # type: ignore[call-overload]
world.broadcast(x, reproducible=True)  # type: ignore[call-overload]
"""
    )
    python("-m", "mypy", "--strict", "--cache-dir=/dev/null", "app.py")
