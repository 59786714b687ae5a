"""The report as one HTML page, which has no script and fetches nothing."""

from collections.abc import Iterable, Sequence
from importlib import metadata, resources
from xml.etree.ElementTree import Element, tostring

from graphkiln.cli.report import charts
from graphkiln.cli.report.ceilings import operand_type
from graphkiln.cli.report.markup import tag
from graphkiln.cli.report.profile import Group, Profile
from graphkiln.ir.module import Origin
from graphkiln.ir.types import dtype_name

SLOWEST_SHOWN = 12
"""The kinds and the slowest kernels have this many rows between them, so as to fit beside the roofline."""
OPERATORS_SHOWN = 6


def render_page(profile: Profile, ceilings: charts.Ceilings, title: str, facts: Sequence[str]) -> str:
    style = tag("style")
    style.text = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        tag("meta", name="viewport", content="width=device-width"),
        tag("title", f"{title}: graphkiln perf"),
        style,
    )
    plain = sum(group.share for group in profile.singles if not group.gflop_per_s)
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p", *(tag("span", fact) for fact in facts))),
        _tiles(profile, ceilings),
        tag(
            "div.pair",
            _section("Where the time goes", "", *_summaries(profile)),
            _section(
                "Roofline",
                f"ceilings measured on this machine; steps that multiply nothing ({plain:.0%}) are left out",
                charts.roofline(profile, ceilings),
            ),
        ),
        _section(
            "The arena over time",
            "the steps of one run, and each buffer in the colour of the step that fills it",
            charts.arena(profile),
        ),
        _section(
            "Every step", "in the order in which they run, with the nodes that each fused", _steps(profile)
        ),
        tag("footer", f"graphkiln {metadata.version('graphkiln')}"),
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


def _section(heading: str, remark: str, *contents: Element) -> Element:
    return tag("section", tag("h2", heading, tag("small", remark)), *contents)


def _tiles(profile: Profile, ceilings: charts.Ceilings) -> Element:
    ms, steps = profile.runs.milliseconds, profile.steps
    peaks = [ceilings.flops[dtype_name(operand_type(step))] for step in profile.timed]
    floor = sum(step.flops / peak for step, peak in zip(steps, peaks)) / 1e6
    rate = sum(step.flops for step in steps) / ms["median"] / 1e6
    nodes = len({origin for step in steps for origin in step.origins})
    on_host = sum(step.kind == "host" for step in steps)
    size = max(profile.arena_bytes, *(place.stop for place in profile.arena_ranges.values()), 0)
    unit, scale = charts.byte_unit(size)
    tiles = [
        (_figure(ms["median"]), "ms", f"median; fastest {_figure(ms['fastest'])}, p99 {_figure(ms['p99'])}"),
        (_figure(profile.runs.rate), "runs/s", f"over {len(profile.runs.seconds):,} runs"),
        (_figure(rate), "GFLOP/s", f"{floor / ms['median']:.0%} of the ceiling"),
        (f"{len(steps) - on_host:,}", "kernels", f"from {nodes:,} nodes; {on_host or 'no'} host steps"),
        (_figure(size / scale), unit, f"of arena, for {len(profile.arena_ranges):,} buffers"),
    ]
    return tag(
        "div.tiles", *(tag("div", tag("b", n), f" {unit}", tag("small", more)) for n, unit, more in tiles)
    )


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.95 or not number else f"{number:#.3g}"


def _summaries(profile: Profile) -> list[Element]:
    kinds = profile.kinds
    alike = profile.grouped(lambda step: (step.kind, step.detail))[: max(SLOWEST_SHOWN - len(kinds), 3)]
    longest = max((group.share for group in kinds), default=0)

    def rows(groups: Iterable[Group], detailed: bool) -> Iterable[Element]:
        for group in groups:
            name = _kind(group, group.steps[0].detail if detailed else "")
            yield tag("tr", name, tag("td.n", str(len(group.steps))), *_measures(group, longest))

    headings = "n.steps", "n.ms", "n.share", ".", "n.rate"
    return [
        _table([".by kind", *headings], rows(kinds, False)),
        _table([".slowest kernels", *headings], rows(alike, True)),
    ]


def _steps(profile: Profile) -> Element:
    groups = profile.singles
    longest = max((group.share for group in groups), default=0)
    rows = (
        tag(
            "tr",
            tag("td.n", str(number)),
            _kind(group, group.steps[0].detail),
            *_measures(group, longest),
            tag("td.nodes", *_nodes(group.steps[0].origins)),
            id=f"step{number}",
        )
        for number, group in enumerate(groups, 1)
    )
    return _table(["n.step", ".kernel", "n.ms", "n.share", ".", "n.rate", ".ONNX nodes"], rows)


def _table(headings: Iterable[str], rows: Iterable[Element]) -> Element:
    cells = (tag("th.n" if kind else "th", text) for kind, text in (h.split(".") for h in headings))
    return tag("table", tag("thead", tag("tr", *cells)), tag("tbody", *rows))


def _kind(group: Group, detail: str) -> Element:
    kind = group.steps[0].kind
    return tag("td.kind", tag(f"i.{kind}"), kind, " ", tag("small", detail.replace(" x ", "×")))


def _measures(group: Group, longest: float) -> list[Element]:
    bar = tag(f"i.{group.steps[0].kind}", style=f"width: {group.share and group.share / longest:.1%}")
    cells = f"{1000 * group.seconds:.3f}", f"{group.share:.1%}"
    return [*(tag("td.n", cell) for cell in cells), tag("td.bar", bar), tag("td.n", group.rate)]


def _nodes(origins: Sequence[Origin]) -> list[Element]:
    if not origins:
        return [tag("small", "none: the compiler added this step")]
    operators = " + ".join(str(origin.op_type) for origin in origins[:OPERATORS_SHOWN])
    more = f" + {len(origins) - OPERATORS_SHOWN} more" if origins[OPERATORS_SHOWN:] else ""
    summary = tag("summary", operators + more, " ", tag("small", str(origins[0].name)))
    items = (tag("li", f"{origin.op_type} ", tag("code", str(origin.name))) for origin in origins)
    return [tag("details", summary, tag("ol", *items))]
