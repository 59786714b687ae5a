"""Runs a stage over many cases, each in a child process, so that no case can end the sweep."""

import gc
import multiprocessing
import os
import resource
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.sweep.cases import Case, Record

Work = Callable[[Case], Record]
SECONDS = 300
MEMORY = 10 << 30


def chosen(stage: str, cases: list[Case], patterns: list[str], again: str | None) -> list[Case]:
    """The cases that match, in the order of the patterns. Those to be done again lose their records."""
    cases = list(dict.fromkeys(case for pattern in patterns for case in cases if fnmatch(case.name, pattern)))
    for case in cases:
        if again == "all" or (again == "failures" and "cause" in (case.record(stage) or {})):
            case.forget(stage)
    return cases


def run_stage(stage: str, cases: Iterable[Case], work: Work, seconds: float = SECONDS) -> None:
    """Passes over the cases that have a record of the stage already."""
    gc.freeze()  # Otherwise each child's collector would walk, and so copy, all that the parent has imported.
    for case in cases:
        if case.record(stage) is None:
            case.folder.mkdir(parents=True, exist_ok=True)
            start = time.perf_counter()
            record = _in_child(work, case, case.folder / f"{stage}.log", seconds)
            record["seconds"] = round(time.perf_counter() - start, 1)
            case.write_record(stage, record)
            print(
                stage,
                case.name,
                f"{record['seconds']}s",
                record["verdict"],
                record.get("cause", ""),
                flush=True,
            )


def cause_of(error: BaseException) -> str:
    """One line, about the first of a chain of exceptions."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def _in_child(work: Work, case: Case, log: Path, seconds: float) -> Record:
    """A fork starts with the parent's imports, which take longer than most cases do."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(work, case, log, sender))
    child.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            return {"verdict": "timed out", "cause": f"no result in {seconds:g} s"}
        return receiver.recv()
    except EOFError:
        child.join()
        code = child.exitcode
        return {
            "verdict": "crashed",
            "cause": signal.Signals(-code).name if code < 0 else f"exit status {code}",
        }
    finally:
        child.kill()
        child.join()


def _child(work: Work, case: Case, log: Path, sender: Connection) -> None:
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    try:
        record = work(case)
    except Exception as error:
        traceback.print_exc()
        record = {
            "verdict": "out of memory" if isinstance(error, MemoryError) else "crashed",
            "cause": cause_of(error),
        }
    sender.send(record)
