"""Operators that PyTorch's exporter lacks or gets wrong, beside eager PyTorch."""

import math

import pytest

import graphkiln as gk

torch = pytest.importorskip("torch")
F = torch.nn.functional

MAGNITUDES = torch.cat(
    [10 ** torch.linspace(-30, 30, 61), torch.linspace(0, 9, 91), torch.tensor([math.inf])]
)
ANY_FLOAT = torch.cat([MAGNITUDES, -MAGNITUDES, torch.tensor([math.nan])])
LONG = torch.tensor([2**24 + 1, -(2**24) - 3, 2**60 + 7, -(2**60) - 7, 0, 6, -6])
IMAGES = torch.randn(2, 3, 4, 6, generator=torch.Generator().manual_seed(0))
MASKED = IMAGES.masked_fill(IMAGES < 0, -math.inf)
TIES = (IMAGES * 2).long()


def compiled(function, x):
    class Calling(torch.nn.Module):
        def forward(self, x):
            return function(x)

    return gk.compile(torch.export.export(Calling(), (x,)))


def check(function, x, **tolerances):
    found = [torch.from_numpy(y) for y in compiled(function, x).run({"x": x}).values()]
    expected = torch.utils._pytree.tree_leaves(function(x))
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_formulas_neither_cancel_nor_overflow(dtype):
    def formulas(x):
        unary = torch.log1p, torch.expm1, torch.special.expm1, torch.erfc, torch.special.erfcx, F.logsigmoid
        binary = torch.logaddexp, torch.logaddexp2, torch.hypot, torch.fmax, torch.fmin
        return [f(x) for f in unary] + [f(x, x.roll(5)) for f in binary] + [x.angle()]

    limits = torch.finfo(dtype)
    check(formulas, ANY_FLOAT.to(dtype), rtol=100 * limits.eps, atol=limits.tiny)


def test_integers_are_divided_with_all_their_bits():
    def quotients(x):
        pairs = (x, 3), (x, -3), (x, x[5]), (-7, 2), (-7, x[5])
        return [torch.div(*pair, rounding_mode=mode) for pair in pairs for mode in ("floor", "trunc")]

    check(quotients, LONG)


def test_floats_are_divided_as_python_does():
    check(
        lambda x: (x // 0.1, torch.div(x, -0.1, rounding_mode="floor"), 1 // x, x * 1e4 % 0.7, -3 % x),
        torch.arange(-20.0, 21) / 10,
    )


def test_numbers_in_a_program_of_doubles_are_not_rounded():
    def uses(x):
        return (
            x * 0.1,
            0.1 - x,
            x > 0.1,
            x.clamp(max=0.7),
            x.masked_fill(x > 1, 1e300),
            torch.full_like(x, 0.3),
        )

    check(uses, torch.tensor([0.1, 0.1 + 1e-12, 0.7, 1.3], dtype=torch.float64), rtol=0, atol=0)


def test_angles_on_the_axes():
    def angles(x):
        return torch.atan2(x[:, None], x), x.copysign(x[:, None]), torch.complex(x, x.roll(3)).angle()

    check(angles, torch.tensor([0, -0.0, 1, -1, 3, math.inf, -math.inf, math.nan]))


CASES = {
    "steps": (
        lambda x: (torch.arange(0.1, -7.9, -4.0) + x.sum(), torch.linspace(x[0], x[1], 1)),
        IMAGES[0, 0, 0],
    ),
    "integers as floats": (
        lambda x: (x.atan2(x + 1), x.angle(), x.softmax(1, torch.float32), x.floor()),
        TIES,
    ),
    "smoothed labels": (lambda x: F.cross_entropy(x, x.argmin(1), label_smoothing=0.3), IMAGES),
    "soft labels": (lambda x: F.cross_entropy(x, x.flip(0).softmax(1)), IMAGES),
    "mean of scattered": (lambda x: x.scatter_reduce(1, (x > 0).long(), x * 2, "mean"), IMAGES),
    "products": (lambda x: (x.cumprod(-1), x.cumprod(0), (x > -1).cumprod(1), x.int().cumprod(2)), IMAGES),
    "order": (
        lambda x: (x.sort(stable=True, descending=True), x.amax(), x.amin()),
        TIES,
    ),
    "bytes": (lambda x: (x >> 4, x << 3, x << x % 8), (TIES * 37).byte()),
    "antialiased": (lambda x: F.interpolate(x, None, 0.5, mode="bilinear", antialias=True), IMAGES),
    "booleans": (lambda x: (x.isfinite(), x.square()), IMAGES > 0),
    "diagonals": (lambda x: [x.diagonal(n, 3, 1) for n in (-2, 0, 1, 9)], MASKED),
    "scattered maxima": (
        lambda x: x.scatter_reduce(1, (x > 0).long(), x, "amax", include_self=False),
        MASKED,
    ),
    "signs": (lambda x: (x.sign(), x.heaviside(x[1])), ANY_FLOAT),
    "histograms": (lambda x: (x.histc(7), x.histc(1), (x * 0).histc(4), x.histc(3, 2, 2)), IMAGES),
    "selected": (lambda x: x.masked_select(x[0] > 0), IMAGES),
    "distances": (lambda x: [torch.cdist(x, x[0], p) for p in (1.0, 2.0, math.inf)], IMAGES),
    "adaptive maxima": (lambda x: [F.adaptive_max_pool2d(x, n, return_indices=True) for n in (1, 2)], IMAGES),
    "adaptive means": (lambda x: F.adaptive_avg_pool3d(x, (1, 2, 3)), IMAGES),
    "attention": (lambda x: F.scaled_dot_product_attention(x[0], x[1], x[0], x[0, 0, :, :4] > 0), IMAGES),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees(name):
    check(*CASES[name])


def test_draws_without_replacement_do_not_repeat():
    weights = torch.tensor([[1000.0, 1, 0, 1]]).repeat(50, 1)
    (draws,) = compiled(lambda x: x.multinomial(3), weights).run({"x": weights}).values()
    assert all(sorted(row) == [0, 1, 3] for row in draws)
    assert (draws[:, 0] == 0).sum() > 40


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), "avg_pool2d.*divisor_override"),
        (lambda x: F.interpolate(x.byte(), 3, mode="bicubic"), "fixed point"),
        (lambda x: F.interpolate(x, None, 0.7, mode="bilinear", antialias=True), "scales_h"),
        (lambda x: torch.einsum("abcd->a", x.byte()), "short integers"),
        (lambda x: x.logcumsumexp(0), "logcumsumexp"),
        (lambda x: F.interpolate(x, 3, mode="bilinear", align_corners=True, antialias=True), "corners"),
    ],
)
def test_what_would_be_translated_wrongly_is_refused(function, cause):
    with pytest.raises(gk.UnsupportedError, match=cause):
        compiled(function, IMAGES)
