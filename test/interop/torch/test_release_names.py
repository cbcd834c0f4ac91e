"""The Python names and the variables that torch_tutti had in release 0.1.0."""

import copy
import json
import os

import torch
import torch.distributed as dist
import torch_tutti
from jobs import job


def values_of(options):
    return options.is_high_priority_stream, options.record_stacks, options.on_failure


@job(size=1, joins=False)
def test_options_keep_their_order_their_names_and_their_variables(me):
    wanted = (True, True, "raise")
    assert values_of(torch_tutti.Options())[:2] == (False, False)
    assert values_of(copy.deepcopy(torch_tutti.Options(*wanted))) == wanted
    named = torch_tutti.Options(
        is_high_priority_stream=True, record_stacks=True, on_failure="raise"
    )
    assert values_of(copy.copy(named)) == wanted
    assigned = torch_tutti.Options()
    assigned.is_high_priority_stream, assigned.record_stacks, assigned.on_failure = wanted
    assert values_of(assigned) == wanted
    os.environ |= {"TORCH_TUTTI_STACKS": "1", "TORCH_TUTTI_ON_FAILURE": "raise"}
    assert values_of(torch_tutti.Options()) == (False, True, "raise")


@job(joins=False)
def test_the_example_of_its_manual_and_the_backends_methods_work(me):
    assert callable(torch_tutti.register)
    me.join(pg_options=torch_tutti.Options(record_stacks=True))
    gradient = torch_tutti.empty(2, 3, dtype=torch.float64, device="cpu").fill_(1)
    dist.all_reduce(gradient)
    assert gradient.tolist() == [[2] * 3] * 2
    del gradient
    torch_tutti.empty_cache()

    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert backend.options.record_stacks and backend.get_error().name == "SUCCESS"
    assert isinstance(type(backend).mem_allocator, property)
    backend.dump(path=str(path := me.folder / f"own{me.rank}.json"))
    assert __file__ in json.loads(path.read_text())["entries"][-1]["stack"]
