"""The report's plots, as SVG."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from graphkiln.cli.report.markup import tag, with_tooltip
from graphkiln.cli.report.profile import Group, Profile, name_nodes
from graphkiln.planner.memory import lifetimes

LEFT, RIGHT, TOP, BOTTOM = 48, 14, 22, 38
"""The margins of a plot."""


@dataclass(frozen=True)
class Ceilings:
    flops: Mapping[str, float]
    """In GFLOP/s, by the type of the operands."""
    reads: Mapping[str, float]
    """In GB/s, by where the data is."""


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]
    place: Callable[[float], float]


def roofline(profile: Profile, ceilings: Ceilings) -> Element:
    """Each step that does arithmetic is a dot, whose area is its time."""
    width, height = 560, 330
    dots = [(number, group) for number, group in enumerate(profile.singles) if group.gflop_per_s]
    rates = [group.gflop_per_s for _, group in dots]
    intensities = [group.gflop_per_s / group.gb_per_s for _, group in dots]
    peak, fastest = max(ceilings.flops.values()), max(ceilings.reads.values())
    ridges = [peak / rate for rate in ceilings.reads.values()]
    least, most = min([min(ridges) / 4, *intensities]) / 1.3, max([8 * max(ridges), *intensities]) * 1.3
    lowest, highest = min([peak / 30, *rates]) / 1.3, max([peak, *rates]) * 1.4
    x = _logarithmic("operations for each byte", least, most, LEFT, width - RIGHT)
    y = _logarithmic("GFLOP/s", lowest, highest, height - BOTTOM, TOP)

    def point(intensity: float, rate: float) -> tuple[float, float]:
        return x.place(intensity), y.place(rate)

    svg = _plot(width, height, x, y, "Roofline")
    for place, rate in ceilings.reads.items():
        start = max(least, lowest / rate)
        (x1, y1), (x2, y2) = point(start, start * rate), point(peak / rate, peak)
        turn = f"rotate({math.degrees(math.atan2(y2 - y1, x2 - x1)):.1f} {x1:.1f} {y1:.1f})"
        along = x1 + (x2 - x1) / 5
        svg.append(tag("line.roof", x1=x1, y1=y1, x2=x2, y2=y2))
        svg.append(tag("text.roof", f"{place} {rate:.0f} GB/s", x=along, y=y1 - 6, transform=turn))
    for operands, rate in ceilings.flops.items():
        (x1, level), x2 = point(rate / fastest, rate), x.place(most)
        svg.append(tag("line.roof", x1=x1, y1=level, x2=x2, y2=level))
        svg.append(tag("text.roof", f"{operands} {rate:.0f} GFLOP/s", x=x2, y=level - 9, text_anchor="end"))
    for number, group in sorted(dots, key=lambda dot: -dot[1].seconds):
        cx, cy = point(group.gflop_per_s / group.gb_per_s, group.gflop_per_s)
        dot = tag(f"circle.{group.steps[0].kind}", cx=cx, cy=cy, r=2.5 + 22 * math.sqrt(group.share))
        svg.append(_linked(dot, number, group))
    return svg


def arena(profile: Profile) -> Element:
    """The steps side by side, each as wide as its time. Beneath them, each buffer while it is needed."""
    width, height, band = 1180, 270, 26
    edges = [0.0, *itertools.accumulate(1000 * step.seconds for step in profile.steps)]
    places = {buffer: place for buffer, place in profile.arena_ranges.items() if place}
    size = max((place.stop for place in places.values()), default=1)
    unit, scale = byte_unit(size)
    x = _linear("ms", edges[-1] or 1, LEFT, width - RIGHT)
    y = _linear(unit, size / scale, height - BOTTOM, TOP + band)
    svg = _plot(width, height, x, y, "The steps and the arena over time")

    def box(name: str, first: int, stop: int, top: float, bottom: float) -> Element:
        left, right = x.place(edges[first]), x.place(edges[stop])
        return tag(name, x=left, y=top, width=max(right - left, 0.5), height=max(bottom - top, 0.5))

    for number, group in enumerate(profile.singles):
        if group.seconds:
            svg.append(
                _linked(box(f"rect.{group.steps[0].kind}", number, number + 1, 0, band), number, group)
            )

    # Lifetimes count all the plan's steps, of which jumps and the like take no time.
    timed = set(profile.timed)
    positions = [position for position, step in enumerate(profile.plan.steps) if step in timed]
    for buffer, (born, last) in lifetimes(profile.plan).items():
        first, stop = bisect.bisect_left(positions, born), bisect.bisect_right(positions, last)
        if (place := places.get(buffer)) and edges[first] < edges[stop]:
            top, bottom = y.place(place.stop / scale), y.place(place.start / scale)
            shape = box(f"rect.buffer.{profile.steps[first].kind}", first, stop, top, bottom)
            what = f"{len(place):,} bytes of {buffer.dtype.name} at {place.start:,}"
            svg.append(with_tooltip(shape, what, f"needed from step {first + 1} to step {stop}"))
    return svg


def byte_unit(count: int) -> tuple[str, int]:
    power = min((len(str(count)) - 1) // 3, 3)
    return ["bytes", "kB", "MB", "GB"][power], 1000**power


def _linked(shape: Element, number: int, group: Group) -> Element:
    (step,) = group.steps
    lines = (
        f"Step {number + 1}: {step.kind} {step.detail}",
        f"{1000 * step.seconds:.3f} ms, {group.share:.1%}, {group.rate}",
        name_nodes(step.origins, 3),
    )
    return tag("a", with_tooltip(shape, *lines), href=f"#step{number + 1}", tabindex=-1)


def _linear(title: str, most: float, start: float, end: float) -> Axis:
    wanted = most * 50 / abs(end - start) * (2 if end > start else 0.6)
    step = next(n for n in _round_numbers(wanted, 10 * wanted))
    ticks = [n * step for n in range(int(most / step) + 1)]
    return Axis(title, ticks, lambda value: start + (end - start) * value / most)


def _logarithmic(title: str, least: float, most: float, start: float, end: float) -> Axis:
    ticks = list(_round_numbers(least, most, (1, 3) if most < 2000 * least else (1,)))
    return Axis(title, ticks, lambda value: start + (end - start) * math.log(value / least, most / least))


def _round_numbers(least: float, most: float, digits: Sequence[int] = (1, 2, 5)) -> Iterator[float]:
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    return (n for power in powers for digit in digits if least <= (n := digit * 10.0**power) <= most)


def _plot(width: int, height: int, x: Axis, y: Axis, label: str) -> Element:
    svg = tag("svg", viewBox=f"0 0 {width} {height}", role="img", aria_label=label)
    floor, top = height - BOTTOM, y.place(y.ticks[-1])
    for tick in x.ticks:
        svg.append(tag("line", x1=x.place(tick), x2=x.place(tick), y1=floor, y2=floor + 4))
        svg.append(tag("text", f"{tick:g}", x=x.place(tick), y=floor + 17, text_anchor="middle"))
    for tick in y.ticks:
        svg.append(tag("line", x1=LEFT, x2=width - RIGHT, y1=y.place(tick), y2=y.place(tick)))
        svg.append(tag("text", f"{tick:g}", x=LEFT - 6, y=y.place(tick) + 4, text_anchor="end"))
    svg.append(tag("line", x1=LEFT, x2=width - RIGHT, y1=floor, y2=floor))
    svg.append(tag("text", x.title, x=(LEFT + width - RIGHT) / 2, y=height - 3, text_anchor="middle"))
    turn = f"translate(10 {(top + floor) / 2:.0f}) rotate(-90)"
    svg.append(tag("text", y.title, transform=turn, text_anchor="middle"))
    return svg
