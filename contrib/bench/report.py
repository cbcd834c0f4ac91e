"""Prints the results of one run for a terminal."""

from statistics import geometric_mean

from contenders import OURS, SHARED, TUTTI
from points import Point
from results import Results, Series

TITLES = {TUTTI: "ordinary buffers", SHARED: "tutti_alloc buffers from 16 KiB"}


def cell(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def time_cell(microseconds: float | None) -> str:
    return cell(microseconds, 3 if microseconds and microseconds < 10 else 1)


def fastest_peer_cells(series: Series, point: Point) -> list[str]:
    times = {peer: time for peer in series.peers if (time := series.median(point, peer))}
    if not times:
        return ["-", "-"]
    fastest = min(times, key=lambda peer: times[peer])
    return [fastest, time_cell(times[fastest])]


def print_points(series: Series, every_peer: bool) -> None:
    ours = [name for name in series.contenders if name in OURS]
    timed = series.contenders if every_peer else ours
    fastest = [] if every_peer else ["fastest peer", "its time"]
    rows = [["", "bytes", *timed, *fastest, *(f"x {name}" for name in ours), "timings"]]
    for point, times in series.times.items():
        row = [point.collective, str(point.size)]
        row += [time_cell(series.median(point, name)) for name in timed]
        row += [] if every_peer else fastest_peer_cells(series, point)
        row += [cell(series.ratio(point, name)) for name in ours]
        if any(times.values()):
            rows.append([*row, str(min(len(times[name]) for name in [TUTTI, *series.peers]))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{series}: median microseconds, and the fastest peer's time over Tutti's")
    for row in rows:
        print("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)))


def print_summary(series: Series) -> None:
    print(series)
    for name in series.contenders:
        if name not in OURS or not (points := series.points_of(name)):
            continue
        figures = "too few timings"
        if ratios := series.ratios(name):
            worst = min(ratios, key=lambda point: ratios[point])
            figures = f"geometric mean {geometric_mean(ratios.values()):.2f}x"
            figures += f", least {ratios[worst]:.2f}x ({worst})"
        print(f"  {TITLES.get(name, name)}: {figures}, {len(ratios)} of {len(points)} points")


def report(results: Results, every_peer: bool) -> None:
    all_series = results.series()
    for series in all_series:
        print_points(series, every_peer)
    print(f"\n{results.processor}")
    for series in all_series:
        print_summary(series)
