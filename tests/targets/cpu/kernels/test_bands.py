"""Kernels that run on one band of rows after another."""

import numpy as np
import pytest
from support import normal, parse
from support.native import Checked
from support.plans import kinds, planned

import graphkiln as gk


def convolution(channels, maps, image="h, w", batch="n"):
    graph = f"(float[{batch}, {channels}, {image}] x) => (y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, w, b) }}"
    return parse(graph, w=normal(maps, channels, 3, 3) / 20, b=normal(maps))


def test_bands_cross_rows_and_images_and_the_last_is_short(isa):
    model = convolution(35, 37)
    assert kinds(planned(model, target=isa))[-2] == "bands"
    Checked(model, atol=1e-4).sweep(n=[0, 1, 3], h=[1, 22], w=[2, 41])


def test_large_weights_get_bands_only_for_many_tiles():
    assert "bands" not in kinds(planned(convolution(96, 96, "8, 8", 1)))
    assert "winograd" not in kinds(planned(convolution(96, 96, "200, 200", 1)))


def test_an_open_size_chooses_at_run_time_and_both_ways_give_the_same_bits():
    source, x = convolution(96, 96), normal(40, 96, 12, 12)
    assert {"bands", "winograd"} <= {*kinds(planned(source))}
    model = Checked(source, atol=1e-4)
    model.run({"x": x})
    np.testing.assert_array_equal(model.native.run({"x": x})["y"][:1], model.native.run({"x": x[:1]})["y"])


def test_a_bad_index_in_a_stage_is_reported():
    graph = """(float[1, 32, 16, 16] x, float[1, 32, 5, 16] table, int64[16] rows) => (y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, weights) g = Gather<axis = 2>(table, rows) y = Add(c, g)
    }"""
    source = parse(graph, weights=normal(32, 32, 3, 3) / 20)
    assert kinds(planned(source))[-2] == "bands"
    model, rows = Checked(source, atol=1e-4), np.arange(16) % 5
    model.at({"rows": rows})
    feeds = {"x": normal(1, 32, 16, 16), "table": normal(1, 32, 5, 16), "rows": rows + 3 * (rows == 4)}
    with pytest.raises(gk.InputError, match="the index 7 is out of range for an axis of length 5"):
        model.native.run(feeds)
