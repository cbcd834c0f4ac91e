"""Runs PyTorch's own suite of distributed tests: upstream.py BACKEND RESULTS.json [PATTERN]..."""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path

backend = sys.argv[1]
os.environ |= {"BACKEND": backend, "GLOO_SOCKET_IFNAME": "lo"}
os.environ.setdefault("WORLD_SIZE", "2")
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402

for feature in ("gpu", "cuda", "ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add("tutti")

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

suite.PROFILING_SUPPORTED_BACKENDS.append("tutti")
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("tutti")


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


class Result(unittest.TextTestResult):
    def startTest(self, test):
        self.name = test.id().split(".")[-1]
        outcomes[self.name] = "failed"
        super().startTest(test)

    def addSuccess(self, test):
        outcomes[self.name] = "passed"

    def addSkip(self, test, reason):
        outcomes[self.name] = f"skipped: {reason}"


outcomes = {}
loader = unittest.TestLoader()
loader.testNamePatterns = sys.argv[3:] or None
unittest.TextTestRunner(resultclass=Result).run(loader.loadTestsFromTestCase(Tests))
Path(sys.argv[2]).write_text(json.dumps(outcomes, indent=0))
