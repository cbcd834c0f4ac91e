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


def print_points(series: Series, shown: list[str]) -> None:
    """Prints the times of those `shown`, or else Tutti's and the fastest peer's."""
    ours = [name for name in series.contenders if name in OURS]
    timed = shown or ours
    fastest = [] if shown else ["fastest peer", "its time"]
    rows = [["", "bytes", *timed, *fastest, *(f"x {name}" for name in ours), "timings"]]
    for point, times in series.times.items():
        row = [point.collective, str(point.size)]
        row += [time_cell(series.median(point, name)) for name in timed]
        row += [] if shown else fastest_peer_cells(series, point)
        row += [cell(series.ratio(point, name)) for name in ours]
        if any(times.values()):
            rows.append([*row, str(min(len(times[name]) for name in [TUTTI, *series.peers]))])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{series}: median microseconds, and the fastest peer's time over Tutti's")
    for row in rows:
        print("  ".join(text.rjust(width) for text, width in zip(row, widths, strict=True)))


def print_summary(series: Series, title: str) -> None:
    print(title)
    for name in series.contenders:
        if name not in OURS or not (points := series.points_of(name)):
            continue
        figures = "too few timings"
        if ratios := series.ratios(name):
            worst = min(ratios, key=lambda point: ratios[point])
            figures = f"geometric mean {geometric_mean(ratios.values()):.2f}x"
            figures += f", least {ratios[worst]:.2f}x ({worst})"
        print(f"  {TITLES.get(name, name)}: {figures}, {len(ratios)} of {len(points)} points")


def report(results: Results, every_peer: bool, usual: list[str]) -> None:
    """If some peers are named as the usual ones, the ratios are to those."""
    all_series = results.series()
    for series in all_series:
        print_points(series.against(usual), series.contenders if every_peer else [])
    print(f"\n{results.processor}")
    for series in all_series:
        narrowed = series.against(usual)
        if narrowed.peers == series.peers:
            print_summary(series, str(series))
        else:
            print_summary(narrowed, f"{series}, against {' and '.join(narrowed.peers)}")
            print_summary(series, f"{series}, against every set-up")
