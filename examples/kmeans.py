"""K-means on points that are spread over the ranks, which goes on when a rank dies.

tutti run -n 4 --grace 1h python kmeans.py    # and kill one of the ranks
"""

import argparse
from typing import Any

import numpy as np
import tutti

CENTERS = np.array([[0.0, 0.0], [5.0, 0.0], [0.0, 5.0]])


def local_sums(points: Any, centers: Any) -> Any:
    """For each center, the sum of the points that are nearest to it, and then their number."""
    nearest = np.linalg.norm(points[:, None] - centers, axis=2).argmin(axis=1)
    members = np.eye(len(centers))[nearest].T
    return np.column_stack([members @ points, members.sum(axis=1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps

    team = tutti.init()
    random = np.random.default_rng(team.rank)
    points = random.normal(random.choice(CENTERS, 20_000))
    centers = team.broadcast(random.normal(CENTERS))

    step = 0
    while step < steps:
        sums = local_sums(points, centers)
        try:
            team.allreduce(sums, label=f"step {step}")
            has_sums = True
        except tutti.TeamError:
            has_sums = False
        # A failure can end the call well on some ranks and not on others.
        if team.agree(has_sums):
            centers = sums[:, :-1] / sums[:, -1:]
            step += 1
        else:
            team = team.shrink()

    if team.rank == 0:
        print(f"{team.size} ranks found", (centers.round() + 0).tolist())  # + 0 turns -0 into 0


if __name__ == "__main__":
    main()
