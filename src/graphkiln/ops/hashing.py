"""Austin Appleby's MurmurHash3, in its 32-bit form. It runs as a host step."""

import numpy as np

from graphkiln.ir.immutable import immutable
from graphkiln.ir.module import Op
from graphkiln.ir.types import STRING, UINT32, Array, TensorType
from graphkiln.ops.rules import expect


@immutable
class MurmurHash(Op):
    """Of the UTF-8 of each string, or of the little-endian bytes of each number."""

    seed: int

    def infer(self, x: TensorType) -> TensorType:
        is_number = x.dtype.kind in "iuf" and x.dtype.itemsize >= 4
        expect(x.dtype == STRING or is_number, f"{x} holds neither strings nor numbers of 32 or 64 bits")
        return TensorType(UINT32, x.shape)

    def evaluate(self, x: Array) -> Array:
        if x.dtype != STRING:
            words = np.ascontiguousarray(x).view(UINT32).reshape(x.size, x.itemsize // 4)
            return self._hashes(words, x.itemsize).reshape(x.shape)
        keys = np.array([text.encode(errors="surrogatepass") for text in x.flat], object)
        lengths, hashes = np.fromiter(map(len, keys), int, x.size), np.empty(x.size, UINT32)
        for length in np.unique(lengths).tolist():
            chosen = np.flatnonzero(lengths == length)
            filler = bytes(-length % 4)
            words = np.frombuffer(b"".join(key + filler for key in keys[chosen]), UINT32)
            hashes[chosen] = self._hashes(words.reshape(len(chosen), -(-length // 4)), length)
        return hashes.reshape(x.shape)

    def _hashes(self, words: Array, length: int) -> Array:
        """Each row is a key of `length` bytes, with zeros after them."""
        state: Array = np.full(len(words), self.seed % 2**32, UINT32)
        for number, word in enumerate((_rotated(words * 0xCC9E2D51, 15) * 0x1B873593).T):
            state = state ^ word
            if number < length // 4:
                state = _rotated(state, 13) * 5 + 0xE6546B64
        state = state ^ length
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            state = (state ^ (state >> shift)) * factor
        return state


def _rotated(words: Array, bits: int) -> Array:
    return (words << bits) | (words >> (32 - bits))
