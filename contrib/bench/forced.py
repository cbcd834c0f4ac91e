"""Finds where a forced algorithm beats the default on one host. Start it with `run.sh forced`.

Among hundreds of comparisons, some win by chance. So a first run only names suspects, and a second
one judges them, with new processes and two jobs of each kind. The gain is that of the slower forced
job over the faster default one, in the same way of timing and at the same distance.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from contenders import TUTTI, Contender, on_one_host, tutti_with
from distances import Distance
from points import COLLECTIVES, SIZES_TO_16M, Point, points_of, size_list
from results import WAYS, Results, Series, processor_name, save
from turns import Plan, measure

SUSPECT_GAIN, CLEAR_GAIN = 1.05, 1.10
SEARCH_ROUNDS, TRIAL_ROUNDS = 3, 5
SEARCH, TRIAL = "forced-search", "forced-trial"
AGAIN = " again"


class Suspect(NamedTuple):
    way: str
    distance: Distance | None
    point: Point
    algorithm: str


def twice(name: str) -> list[str]:
    return [name, name + AGAIN]


def find_suspects(search: Results) -> list[Suspect]:
    return [
        Suspect(series.way, series.distance, point, algorithm)
        for series in search.series()
        for point, times in series.times.items()
        for algorithm in series.peers
        if times[TUTTI] and times[algorithm]
        if series.ratio_to(point, algorithm, TUTTI) > SUSPECT_GAIN
    ]


def gain_of(suspect: Suspect, trial: Series) -> float | None:
    """None if the trial did not meet the suspect's distance for long enough."""
    defaults, forced = twice(TUTTI), twice(suspect.algorithm)
    if suspect.point not in trial.times or not trial.has_enough(suspect.point, *defaults, *forced):
        return None
    return min(trial.ratio_to(suspect.point, one, other) for one in forced for other in defaults)


def print_verdicts(search: Results, trial: Results) -> None:
    print("| way | distance | points searched | suspects judged ", end="")
    print(f"| where a forced algorithm gains over {CLEAR_GAIN - 1:.0%} |\n|---|---|---|---|---|")
    suspects = find_suspects(search)
    for series in search.series():
        judge = trial.series_at(series.way, series.distance)
        here = [one for one in suspects if (one.way, one.distance) == (series.way, series.distance)]
        gains = {one: gain for one in here if (gain := gain_of(one, judge))}
        wins = [
            f"{one.point}: `{one.algorithm}` {gain:.2f}"
            for one, gain in gains.items()
            if gain > CLEAR_GAIN
        ]
        planned = search.series_at(series.way, None).times
        searched = sum(all(series.times[at][name] for name in planned[at]) for at in planned)
        counts = f"{searched} of {len(planned)} | {len(gains)} of {len(here)}"
        print(f"| {series.way} | {series.distance or ''} | {counts} ", end="")
        print(f"| {', '.join(wins) or 'nowhere'} |")


def list_algorithms(work: Path) -> dict[str, list[str]]:
    info = json.loads(subprocess.check_output([work / "prefix/bin/tutti", "info", "--json"]))
    shm = next(library for library in info["team_libs"] if library["name"] == "shm")
    return {key: [f"shm/{name}" for name in names] for key, names in shm["algorithms"].items()}


def run(plan: Plan, default: Contender, ranks: int, rounds: int) -> Results:
    if not plan:
        return Results(processor_name(), rounds, [])
    contenders = []
    for name in dict.fromkeys(name for names in plan.values() for name in names):
        rule = name.removesuffix(AGAIN)
        settings = [] if rule == TUTTI else [f"TUTTI_TUNE={rule}"]
        contenders.append(tutti_with(default, name, settings))
    return measure(contenders, ranks, plan, rounds)


def plan_trial(suspects: list[Suspect]) -> Plan:
    plan: Plan = {}
    for suspect in suspects:
        names = plan.setdefault((suspect.way, suspect.point), twice(TUTTI))
        if suspect.algorithm not in names:
            names += twice(suspect.algorithm)
    return plan


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run.sh forced", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--peers", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "-c", "--collective", action="append", choices=COLLECTIVES.split(), help="default: all"
    )
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument(
        "--sizes", type=size_list, default=SIZES_TO_16M, help="default: %(default)s"
    )
    parser.add_argument("--way", action="append", choices=WAYS, help="default: both")
    parser.add_argument("--tutti-alloc", action="store_true", help="in place of ordinary buffers")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for both runs' timings")
    arguments = parser.parse_args()
    if arguments.ranks < 2:
        parser.error("it takes at least 2 ranks")
    if arguments.save and not arguments.save.is_dir():
        parser.error(f"--save: there is no folder {arguments.save}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    ordinary, shared = on_one_host(arguments.work, arguments.peers, arguments.ranks)[:2]
    default = shared if arguments.tutti_alloc else ordinary
    algorithms = list_algorithms(arguments.work)
    plan = {
        (way, point): [TUTTI, *algorithms[point.collective]]
        for point in points_of(arguments.collective or ["all"], arguments.sizes)
        for way in arguments.way or WAYS
    }
    search = run(plan, default, arguments.ranks, SEARCH_ROUNDS)
    trial = run(plan_trial(find_suspects(search)), default, arguments.ranks, TRIAL_ROUNDS)
    if arguments.save:
        save(search, arguments.save / f"{SEARCH}.json")
        save(trial, arguments.save / f"{TRIAL}.json")
    print_verdicts(search, trial)


if __name__ == "__main__":
    main()
