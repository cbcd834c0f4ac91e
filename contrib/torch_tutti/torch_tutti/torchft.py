"""Tutti for torchft: `Manager(pg=ProcessGroupTutti(), ...)`."""

import math
from datetime import timedelta

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from torch_tutti._backend import Options, backend_of
from torch_tutti._membership import create_group
from torch_tutti._reductions import Compression, Order

__all__ = ["ProcessGroupTutti"]


class ProcessGroupTutti(ProcessGroupWrapper):  # type: ignore[misc]
    """A group for CPU and CUDA tensors that torchft makes anew for each quorum."""

    def __init__(
        self,
        timeout: timedelta = timedelta(seconds=60),
        *,
        reproducible: Order | None = None,
        compression: Compression | None = None,
    ) -> None:
        super().__init__(timeout)
        self._tutti_options = Options(
            on_failure="raise", reproducible=reproducible, compression=compression
        )

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        options, name = self._tutti_options, f"torchft quorum {self._quorum_id}"
        return create_group(
            store, rank, world_size, timeout=self._timeout, pg_options=options, name=name
        )

    def getBackendName(self) -> str:
        return "torchft-tutti"

    def abort(self, errored: bool = True) -> None:
        if self._pg and not errored:  # a new quorum is no incident
            backend_of(self._pg).leave()
        super().abort(errored)

    def errored(self) -> Exception | None:
        """torchft asks before it commits a step, when the GPU has finished that."""
        if not self._pg:
            return None
        backend = backend_of(self._pg)
        backend.flush_cuda_collectives(math.inf)  # the calls' own timeouts end the wait
        if (error := backend.get_error()).name == "SUCCESS":
            return None
        return RuntimeError(f"the process group has failed: {error.name}")
