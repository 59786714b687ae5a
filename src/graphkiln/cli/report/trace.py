"""A timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from typing import Any

from graphkiln.cli.report.profile import Profile, name_nodes

NODES_SHOWN = 20


def render_trace(profile: Profile, title: str) -> str:
    spans = profile.trace.spans
    nodes = [name_nodes(step.origins, NODES_SHOWN) for step in profile.steps]
    events = [_event("M", "process_name", 0, name=title)]
    for thread in sorted({0, *(span.thread for span in spans)}):
        events.append(_event("M", "thread_name", thread, name=f"worker {thread}" if thread else "caller"))
    events.append(_event("X", "run", 0) | _between(0, profile.trace.nanoseconds))
    for start, end, thread, number, units in spans:
        step = profile.steps[number]
        event = _event(
            "X", f"{step.kind} {step.detail}", thread, step=number + 1, units=units, nodes=nodes[number]
        )
        events.append(event | _between(start, end) | {"cat": step.kind})
    return json.dumps({"traceEvents": events})


def _event(phase: str, title: str, thread: int, /, **args: object) -> dict[str, Any]:
    return {"ph": phase, "name": title, "pid": 1, "tid": thread + 1, "args": args}  # To Perfetto, 0 is idle.


def _between(start: int, end: int) -> dict[str, float]:
    """In microseconds."""
    return {"ts": start / 1000, "dur": (end - start) / 1000}
