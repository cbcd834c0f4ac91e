"""A JAX program for `tutti run`, whose ranks share the first GPU. Its argument is a free port."""

import os
import sys

import jax
import numpy as np

rank, size = int(os.environ["TUTTI_RANK"]), int(os.environ["TUTTI_SIZE"])
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(address, size, rank, [0], coordinator_bind_address=address)
inputs = np.arange(size * size, dtype="float32").reshape(size, size)
after = [(one, (one + 1) % size) for one in range(size)]
calls = (
    (lambda x: jax.lax.psum(x, "ranks"), inputs.sum(0)),
    (lambda x: jax.lax.all_gather(x, "ranks"), inputs),
    (lambda x: jax.lax.all_to_all(x, "ranks", 0, 0), inputs[:, rank]),
    (lambda x: jax.lax.ppermute(x, "ranks", after), inputs[rank - 1]),
)
for call, expected in calls:
    np.testing.assert_array_equal(jax.pmap(call, "ranks")(inputs[rank : rank + 1])[0], expected)
