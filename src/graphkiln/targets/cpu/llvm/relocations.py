"""How each architecture's instructions refer to an address, as its ELF ABI lays down.

These are the kinds that position-independent code of the small model has. Those in instructions are relative
to the place itself or to its page, so they hold wherever the image is loaded.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

PAGE_BITS = 12
STUB_BYTES = 8


class RelocationKind(NamedTuple):
    patch: Callable[[int, int, int], int]
    """(the 32 bits at the place, the place, the address that is meant) -> the new bits."""
    refers_to: Literal["symbol", "pointer"] = "symbol"
    """The symbol itself, or the slot of the table that holds its address."""


class Abi(NamedTuple):
    stub: bytes
    """It jumps to the address that follows it, and changes no register that a callee may rely on."""
    absolute: int
    """The kind that stands for a whole address, among data."""
    kinds: dict[int, RelocationKind]


def _signed(value: int, bits: int) -> int:
    assert -(1 << bits - 1) <= value < 1 << bits - 1, "a symbol is out of reach"
    return value & (1 << bits) - 1


def _distance(_: int, place: int, address: int) -> int:
    return _signed(address - place, 32)


def _branch(instruction: int, place: int, address: int) -> int:
    return instruction | _signed(address - place >> 2, 26)


def _page(instruction: int, place: int, address: int) -> int:
    """The immediate of `adrp` is in two parts."""
    pages = _signed((address >> PAGE_BITS) - (place >> PAGE_BITS), 21)
    return instruction | (pages & 3) << 29 | pages >> 2 << 5


def _in_page(unit: int) -> Callable[[int, int, int], int]:
    """A load counts its offset in units of what it loads."""

    def patch(instruction: int, _: int, address: int) -> int:
        offset, rest = divmod(address % (1 << PAGE_BITS), unit)
        assert not rest, "a symbol is not aligned"
        return instruction | offset << 10

    return patch


ABIS = {
    "x86_64": Abi(
        bytes.fromhex("ff 25 02 00 00 00  cc cc"),  # jmp [rip + 2]
        absolute=1,
        kinds={
            2: RelocationKind(_distance),  # PC32
            4: RelocationKind(_distance),  # PLT32
            9: RelocationKind(_distance, "pointer"),  # GOTPCREL
            41: RelocationKind(_distance, "pointer"),  # GOTPCRELX
            42: RelocationKind(_distance, "pointer"),  # REX_GOTPCRELX
        },
    ),
    "aarch64": Abi(
        bytes.fromhex("50 00 00 58  00 02 1f d6"),  # ldr x16, .+8; br x16
        absolute=257,
        kinds={
            261: RelocationKind(_distance),  # PREL32
            275: RelocationKind(_page),  # ADR_PREL_PG_HI21
            277: RelocationKind(_in_page(1)),  # ADD_ABS_LO12_NC
            278: RelocationKind(_in_page(1)),  # LDST8_ABS_LO12_NC
            282: RelocationKind(_branch),  # JUMP26
            283: RelocationKind(_branch),  # CALL26
            284: RelocationKind(_in_page(2)),  # LDST16_ABS_LO12_NC
            285: RelocationKind(_in_page(4)),  # LDST32_ABS_LO12_NC
            286: RelocationKind(_in_page(8)),  # LDST64_ABS_LO12_NC
            299: RelocationKind(_in_page(16)),  # LDST128_ABS_LO12_NC
            311: RelocationKind(_page, "pointer"),  # ADR_GOT_PAGE
            312: RelocationKind(_in_page(8), "pointer"),  # LD64_GOT_LO12_NC
        },
    ),
}
