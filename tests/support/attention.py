"""Attention and rotary embedding as plain loops in float64. Heads are [batch, heads, tokens, size]."""

import numpy as np


def split(x, heads):
    batch, tokens, width = x.shape
    return x.reshape(batch, tokens, heads, width // heads).transpose(0, 2, 1, 3)


def merge(x):
    batch, heads, tokens, size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * size)


def attend(queries, keys, values, sees=None, scale=None, softcap=0, bias=None, sinks=None):
    """The result and the weights. `sees(entry, query, key)` says whether a query attends to a key."""
    queries, keys, values = (x.astype(np.float64) for x in (queries, keys, values))
    group = queries.shape[1] // keys.shape[1]
    result = np.zeros((*queries.shape[:3], values.shape[3]))
    weights = np.zeros((*queries.shape[:3], keys.shape[2]))
    bias = np.broadcast_to(0 if bias is None else bias, weights.shape).astype(np.float64)
    for n, head, i in np.ndindex(queries.shape[:3]):
        seen = [j for j in range(keys.shape[2]) if sees is None or sees(n, i, j)]
        scores = keys[n, head // group, seen] @ queries[n, head, i] * (scale or queries.shape[3] ** -0.5)
        scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias[n, head, i, seen]
        scores = np.append(scores, -np.inf if sinks is None else sinks[head])
        if scores.max() > -np.inf:
            powers = np.exp(scores - scores.max())
            weights[n, head, i, seen] = powers[:-1] / powers.sum()
            result[n, head, i] = weights[n, head, i, seen] @ values[n, head // group, seen]
    return result, weights


def rotary_tables(rows, pairs, dtype=np.float32):
    angles = np.arange(rows)[:, None] * 100.0 ** (-np.arange(pairs) / pairs)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def rotate(x, cos, sin, positions, interleaved=False):
    """`positions` is [batch, tokens], and picks rows of the tables."""
    result, pairs = x.astype(np.float64), cos.shape[1]
    for n, i, pair in np.ndindex(*positions.shape, pairs):
        real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        turn = complex(cos[positions[n, i], pair], sin[positions[n, i], pair])
        turned = (result[n, :, i, real] + 1j * result[n, :, i, imaginary]) * turn
        result[n, :, i, real], result[n, :, i, imaginary] = turned.real, turned.imag
    return result
