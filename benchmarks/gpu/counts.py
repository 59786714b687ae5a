"""What can be counted without a GPU: launches, waits, idle SMs, and the host's share of a call.

The driver here only takes notes. So the times leave out the vendor's driver, and no result is right.
"""

import argparse
import os
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import graphkiln as gk
from benchmarks import zoo
from benchmarks.timing import describe_machine, milliseconds, print_table
from graphkiln.runtime.model import dispatcher_of
from graphkiln.targets.gpu.runtime import device
from graphkiln.targets.gpu.runtime.drivers import Call
from graphkiln.targets.gpu.runtime.drivers.interpreter import Interpreter
from graphkiln.targets.gpu.runtime.reports import Reports

MAX_LENGTH, CALLS = 256, 3000


class Counting(Interpreter):
    def __init__(self) -> None:
        super().__init__(0)
        self.restart()

    def restart(self) -> None:
        self.calls: list[Call] = []
        self.waits = self.device_waits = 0

    def copy(self, destination: int, source: int, count: int) -> None:
        """Nothing is there to copy."""

    def wait(self, all_streams: bool = False) -> None:
        self.waits += 1
        self.device_waits += all_streams

    def launch(self, call: Call) -> None:
        self.calls.append(call)

    def replay(self, graph: Any) -> None:
        self.calls += graph


def sentence(length: int) -> dict[str, np.ndarray]:
    return {
        name: np.ones((1, length), np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")
    }


def token(driver: Counting) -> Sequence[str]:
    generator = gk.Generator(zoo.model_path("smollm2-int4").parent, target="gpu", precision="fp16")
    decoder = generator._decoder
    slot, _ = decoder.admit([1] * 100)
    decoder.prefill(slot)
    for _ in range(3):
        driver.restart()
        decoder.decode([slot], [1])
    median = statistics.median(call.programs for call in driver.calls)
    return (
        "a token of SmolLM2 int4",
        f"{len(driver.calls)} launches, {driver.waits} wait; median {median:.0f} programs",
    )


def occupancy(driver: Counting, name: str, feeds: dict[str, np.ndarray]) -> Sequence[str]:
    model = gk.compile(zoo.model_path(name), target="gpu", precision="fp16")
    driver.restart()
    model.run(feeds)
    programs = np.array([call.programs for call in driver.calls])
    variant, arrays, sizes = dispatcher_of(model).bind(feeds)
    flops = np.array([step.flops for step in variant.executable.profile(arrays, sizes)])
    busy = np.minimum(programs / driver.sms, 1)
    every, mean = (np.average(x, weights=flops) for x in (busy == 1, busy))
    text = f"{every:.0%} of the arithmetic has a program for every SM; on average {mean:.0%} have one"
    return f"{name} at batch 1", text


def host_times(driver: Counting) -> list[Sequence[str]]:
    model, rows = gk.compile(zoo.model_path("minilm"), target="gpu", precision="fp16"), []
    model.run(sentence(MAX_LENGTH))
    lengths = {
        "one length": [MAX_LENGTH] * CALLS,
        "lengths never seen before": range(1, MAX_LENGTH),
        "random lengths": np.random.default_rng(0).integers(1, MAX_LENGTH + 1, CALLS),
    }
    for kind, each in lengths.items():
        calls = [sentence(length) for length in each]
        driver.restart()
        start = time.perf_counter()
        for feeds in calls:
            model.run(feeds)
        mean = milliseconds((time.perf_counter() - start) / len(calls))
        rows.append(
            (f"minilm at {kind}", f"{mean} ms of host time; {driver.device_waits} waits for the whole GPU")
        )
    return rows


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["TRITON_INTERPRET"] = "1"
    device._devices[0] = device.Device(driver := Counting())
    Reports.wait_and_check = lambda self: (self.pending.clear(), driver.wait())
    picture = {"pixel_values": np.ones((1, 3, 224, 224), np.float32)}
    rows = [token(driver), occupancy(driver, "resnet50", picture), occupancy(driver, "minilm", sentence(128))]
    print(f"{driver.arch}, from {describe_machine(1)}")
    print_table(["work", "count"], [*rows, *host_times(driver)])


if __name__ == "__main__":
    main()
