"""The backend in a program that has set its locale, and with long names."""

import json
import locale
import os

import torch
import torch.distributed as dist
import torch_tutti  # noqa: F401
from jobs import launch, same


def test_a_group_works_with_decimal_commas_and_the_turkish_i(locale_path, tmp_path):
    folder = locale_path("tr_TR.ISO-8859-9")

    def body(me):
        os.environ |= {"LOCPATH": str(folder), "TORCH_TUTTI_ON_FAILURE": "RAISE"}
        locale.setlocale(locale.LC_ALL, "tr_TR.ISO-8859-9")
        me.join(timeout=60.5)
        group = dist.new_group(group_desc="x" + "ç" * 200)
        values = torch.ones(3)
        dist.all_reduce(values, group=group)
        same(values, torch.full((3,), 2.0))
        group._get_backend(torch.device("cpu")).dump(f"{tmp_path}/own{me.rank}.json")

    codes, logs = launch(body, 2, tmp_path, joins=False)
    assert codes == [0, 0], logs
    groups = json.loads((tmp_path / "own0.json").read_bytes())["pg_config"].values()
    assert "x" + "ç" * 125 + "..." in [group["desc"] for group in groups]
