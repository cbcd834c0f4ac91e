"""The arithmetic and the files of contrib/bench, on made-up timings. Nothing is timed here."""

import json
import random
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest

SOURCE = Path(__file__).resolve().parents[2]
BENCH, DATA = SOURCE / "contrib/bench", SOURCE / "test/data"
sys.path.insert(0, str(BENCH))

import forced  # noqa: E402
import turns  # noqa: E402
from distances import find_distances  # noqa: E402
from points import Point, size_list  # noqa: E402
from results import Results, Timing, load, save  # noqa: E402

NEAR, FAR, MOVED = [60, 64], [220, 230], [60, 230]
WAY, POINT = "back-to-back", Point("allreduce", 8)


def timings(name, probes, *times, way=WAY, first=0):
    return [Timing(way, *POINT, name, first + n, time, probes) for n, time in enumerate(times)]


def results_of(*groups, rounds=5):
    return Results("a processor", rounds, [timing for group in groups for timing in group])


def script(name, *arguments):
    command = [
        sys.executable,
        "-B",
        BENCH / name,
        "--work",
        "/nonexistent",
        "--peers",
        "/nonexistent",
    ]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("scale", [0.2, 1, 7])
@pytest.mark.parametrize("clusters", [{80: 500}, {60: 900, 230: 60}, {15: 99, 60: 300, 230: 300}])
def test_distances_come_from_the_probes_and_strays_make_none(clusters, scale):
    chance = random.Random(1)
    probes = [at * chance.uniform(0.8, 1.2) for at, count in clusters.items() for _ in range(count)]
    probes += [100, 120, 145, 170, 900, 40000]
    found = find_distances(probe * scale for probe in probes)
    assert [one.nanoseconds / scale for one in found] == pytest.approx(list(clusters), rel=0.1)


def test_no_probe_belongs_to_two_distances():
    near, far = find_distances([50] * 10 + [110] * 10)
    assert (near.name, far.name) == ("near", "far")
    assert all(near.holds([probe]) != far.holds([probe]) for probe in range(40, 150))


def test_only_timings_at_one_distance_are_compared():
    results = results_of(
        timings("Tutti", NEAR, 1, 1, 1, 1, 1),
        timings("Tutti", FAR, 4, 4, 4, first=5),
        timings("peer", FAR, 3, 3, 3, 3, 3),
        timings("peer", NEAR, 2, 2, 2, first=5),
    )
    assert [series.ratio(POINT, "Tutti") for series in results.series()] == [2, 0.75]


def test_timings_during_which_the_cores_moved_are_dropped():
    results = results_of(
        timings("Tutti", NEAR, 1, 1, 1),
        timings("peer", NEAR, 2, 2, 2),
        timings("peer", MOVED, 9, 9, 9, 9, first=3),
    )
    assert [series.median(POINT, "peer") for series in results.series()] == [2, None]


def test_ways_are_not_mixed_and_the_fastest_peer_counts_in_each():
    times = {"after-barrier": (2, 3, 5), "back-to-back": (1, 6, 4)}
    results = results_of(
        *(
            timings(name, NEAR, time, time, 100 * time, way=way)
            for way in times
            for name, time in zip(["Tutti", "one", "other"], times[way], strict=True)
        )
    )
    found = [(s.ratio(POINT, "Tutti"), s.fastest_peer(POINT, "Tutti")) for s in results.series()]
    assert found == [(1.5, "one"), (4, "other")]


def test_a_series_can_be_narrowed_to_the_usual_peers():
    times = {"Tutti": 2, "plain": 6, "tuned": 3}
    [series] = results_of(*(timings(name, NEAR, *[times[name]] * 3) for name in times)).series()
    ratios = [series.against(peers).ratio(POINT, "Tutti") for peers in (["plain"], [], ["absent"])]
    assert ratios == [3, 1.5, 1.5]


def test_a_point_has_no_ratio_while_any_peer_has_too_few_timings():
    [series] = results_of(
        timings("Tutti", NEAR, 1, 1, 1), timings("slow", NEAR, 9, 9, 9), timings("fast", NEAR, 1, 1)
    ).series()
    assert series.ratios("Tutti") == {}


def test_without_distances_only_times_of_one_round_are_compared():
    [series] = results_of(timings("Tutti", [], 1, 10, 3), timings("peer", [], 2, 20, 30)).series()
    assert series.ratio(POINT, "Tutti") == 2


class JobAtFarDistance:
    def __init__(self, name):
        self.name = name

    def take_turn(self, way, point):
        return [1, *FAR]

    def time(self, way, point, number):
        return Timing(way, *point, self.name, number, 1, FAR)


def test_gaps_are_filled_only_where_timings_are_missing():
    results = results_of(
        timings("Tutti", NEAR, 1, 1, 1, 1, 1),
        timings("peer", NEAR, 1, 1, 1),
        timings("peer", FAR, 1, 1, first=3),
    )
    turns.fill_gaps([JobAtFarDistance("Tutti"), JobAtFarDistance("peer")], results, 60)
    assert sorted(one.contender for one in results.timings[10:]) == [*["Tutti"] * 3, "peer"]
    assert all(series.ratios("Tutti") for series in results.series())


@pytest.mark.parametrize(
    ("probes", "times", "verdict"),
    [
        (NEAR, (3, 3.3, 2, 1.8), "1 of 1 | allreduce of 8 B: `shm/ring` 1.50 |"),
        (NEAR, (3, 2, 2, 2), "1 of 1 | nowhere |"),
        (NEAR, (3, 3, 2, 3), "1 of 1 | nowhere |"),
        (FAR, (3, 3, 2, 2), "0 of 1 | nowhere |"),
    ],
)
def test_a_forced_algorithm_must_win_again_in_both_jobs_at_the_same_distance(
    probes, times, verdict, capsys
):
    search = results_of(timings("Tutti", NEAR, 3, 3, 3), timings("shm/ring", NEAR, 1, 1, 1))
    names = forced.plan_trial(forced.find_suspects(search))[WAY, POINT]
    groups = (timings(name, probes, *[time] * 3) for name, time in zip(names, times, strict=True))
    forced.print_verdicts(search, results_of(*groups))
    assert capsys.readouterr().out.strip().endswith(verdict)


def test_a_saved_file_keeps_everything_and_the_fields_of_version_1_0(tmp_path):
    results = results_of(
        timings("Tutti", NEAR, 1, 2, 3),
        timings("peer", FAR, 4, 5),
        timings("Tutti", NEAR, 6, 7, way="after-barrier"),
        rounds=2,
    )
    save(results, path := tmp_path / "saved.json")
    assert load(path) == results
    assert json.loads(path.read_text())["microseconds"] == {
        "allreduce": [{"Tutti": {"8": 1}, "peer": {"8": 4}}, {"Tutti": {"8": 2}, "peer": {"8": 5}}]
    }


def test_a_file_of_version_1_0_gives_the_ratios_and_curves_that_it_gave():
    rounds = json.loads((DATA / "bench-1.0.json").read_text())["microseconds"]["allreduce"]
    series = load(DATA / "bench-1.0.json").best_series("allreduce", None, None)
    for size in rounds[0]["Tutti"]:
        ratios = (
            median(one[peer][size] / one["Tutti"][size] for one in rounds) for peer in series.peers
        )
        assert series.ratio(Point("allreduce", int(size)), "Tutti") == min(ratios)
        time = median(one["MPICH"][size] for one in rounds)
        assert series.curve("allreduce", "MPICH")[int(size)] == time


@pytest.mark.parametrize(("version", "row"), [("1.0", "plain | not recorded"), ("1.1", WAY)])
def test_the_table_opens_a_file_of_each_version(version, row, tmp_path):
    (tmp_path / "one-host.json").write_bytes((DATA / f"bench-{version}.json").read_bytes())
    table = script("table.py", "--only", "one-host", tmp_path)
    assert table.returncode == 0 and f"| 2 ranks, one host | {row} |" in table.stdout


@pytest.mark.parametrize(
    "damage", [{"version": "2.0"}, {"format": "tutti-perf"}, {"timings": [{}]}, {"microseconds": 1}]
)
def test_the_table_refuses_a_file_that_it_cannot_read(damage, tmp_path):
    saved = json.loads((DATA / "bench-1.1.json").read_text()) | damage
    (tmp_path / "mpi.json").write_text(json.dumps(saved))
    table = script("table.py", "--only", "mpi", tmp_path)
    assert table.returncode == 1 and "mpi.json is not a result" in table.stderr


def test_sizes_take_units_and_come_in_order():
    assert size_list("4M,8,200000,1K,8") == [8, 1024, 200000, 4 << 20]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sizes 8,,16", "'' is not a size"),
        ("--sizes 4", "'4' is not a size"),
        ("--way back-to-back --fast-wire", "--way is not for"),
        ("--floor -c gather", "only allreduce and barrier"),
        ("--mpi lam", "invalid choice"),
        ("--mpi --without MPICH", "this layout has Open MPI; OMPI + UCC"),
        ("--mpi mpich -n 100000", "MPICH cannot be timed"),
        ("--patience -1", "a number of seconds"),
        ("--without Tutti", "this layout has tutti_alloc; Open MPI"),
        ("--save /nonexistent/a.json", "there is no folder"),
    ],
)
def test_a_bad_option_is_named_before_anything_starts(arguments, message):
    run = script("compare.py", *arguments.split())
    assert run.returncode != 0 and message in run.stderr and "Traceback" not in run.stderr
