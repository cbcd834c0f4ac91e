"""Tests of the installed package `tutti`: python -m pytest test/interop/python."""

import os

import pytest
import tutti


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TUTTI_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TUTTI_DUMP_DIR", str(tmp_path / "dumps"))
    monkeypatch.setenv("TUTTI_NET_DEVICES", "lo")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def alone():
    """A job of one rank, in this process."""
    with tutti.init(rank=0, size=1) as world:
        yield world
