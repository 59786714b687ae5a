"""Chains of views that leave a tensor of a random graph with its shape, and its elements in another order.

A view costs only arithmetic on positions, which ends up inside the kernel that reads it. So these put
divisions, negative strides and masks where a kernel may be counting on a plain stride.
"""

import math

import numpy as np

END = 2**63 - 1


def viewed(g, x):
    """`x` behind a chain of views. Now and then the chain is long."""
    if x.rank == 0 or any(0 in size for size in x.shape):
        return x
    first, rng = len(g.results), g.rng
    if rng.random() < 0.25:
        times, state = rng.randint(6, 8), rng.getstate()
        for _ in range(times):  # The same shuffle again and again multiplies the same sizes together.
            rng.setstate(state)
            x = _shuffled(g, x)
    else:
        kinds = [_shuffled] * 2 + [_tail_shuffled] * 4 + [_reversed, _shifted, _every_other]
        for step in [_turned] * (rng.random() < 0.6) + rng.choices(kinds, k=rng.choice([1, 1, 1, 2])):
            x = step(g, x)
    del g.results[first:]  # Were they outputs, they would be stored.
    return x


def _reshaped_like(g, y, x, axes=None):
    """`y` with the sizes of `x`, or of these of its axes. With one open size, the shape may be a constant."""
    axes = range(x.rank) if axes is None else axes
    sizes = [x.shape[axis][0] if len(set(x.shape[axis])) == 1 else -1 for axis in axes]
    if sizes.count(-1) <= 1 and g.rng.random() < 0.7:
        return g.add("Reshape", y, g.argument(sizes))
    return g.add("Reshape", y, g.add("Gather", g.add("Shape", x), g.argument(axes)))


def _turned(g, x):
    """Another axis runs along memory. That of an image's channels is the likeliest."""
    fastest = g.rng.choice([1 % x.rank, g.rng.randrange(x.rank)])
    order = [*(axis for axis in range(x.rank) if axis != fastest), fastest]
    return g.add("Transpose", _reshaped_like(g, x, x, order), perm=np.argsort(order).tolist())


def _factors(g, x, first_axis, most):
    """Some small numbers whose product divides that of the last axes in every run, and what is left of it."""
    spare, found = math.gcd(*(math.prod(array.shape[first_axis:]) for array in x.arrays)), []
    for _ in range(g.rng.randint(1, most)):
        if divisors := [n for n in (2, 3, 4, 5, 8) if spare % n == 0]:
            found.append(g.rng.choice(divisors))
            spare //= found[-1]
    return found, spare


def _permuted(g, x, kept):
    """The axes after the first few, in another order if there is one."""
    order = g.rng.sample(range(kept, x.rank), x.rank - kept)
    return g.add("Transpose", x, perm=[*range(kept), *(order[::-1] if order == sorted(order) else order)])


def _shuffled(g, x):
    """Regroup the last axes, permute the groups and put them back, as a channel shuffle does."""
    kept = g.rng.randrange(min(x.rank, 3))
    sizes = [-1, *_factors(g, x, kept, 2)[0]]
    y = g.add("Reshape", x, g.argument([0] * kept + g.rng.sample(sizes, len(sizes))))
    return _reshaped_like(g, _permuted(g, y, kept * g.rng.randint(0, 1)), x)


def _tail_shuffled(g, x):
    """The first axes are merged meanwhile, as when patches are folded back into an image."""
    factors, spare = _factors(g, x, g.rng.randint(min(x.rank - 1, 2), x.rank - 1), 3)
    y = g.add("Reshape", x, g.argument([-1, spare, *factors]))
    return _reshaped_like(g, _permuted(g, y, 1), x)


def _sliced(g, x, start, end, axis, step):
    return g.add("Slice", x, *(g.argument([n]) for n in (start, end, axis, step)))


def _reversed(g, x):
    return _sliced(g, x, -1, -END, g.rng.randrange(x.rank), -1)


def _shifted(g, x):
    axis = g.rng.randrange(x.rank)
    pads = np.zeros((2, x.rank), np.int64)
    pads[1, axis] = 1
    return _sliced(g, g.add("Pad", x, g.argument(pads.flatten())), 1, END, axis, 1)


def _every_other(g, x):
    axis = g.rng.randrange(x.rank)
    twice = g.add("Tile", x, g.argument([2 if n == axis else 1 for n in range(x.rank)]))
    return _sliced(g, twice, 1, END, axis, 2)
