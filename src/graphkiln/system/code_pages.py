"""Memory that holds machine code. It is never writable and executable at once."""

import ctypes
import weakref

from graphkiln.errors import UnsupportedError
from graphkiln.system import calls


class CodePages:
    """They last as long as this object. Write to `contents`, and then `seal` them."""

    def __init__(self, size: int) -> None:
        try:
            self.address = calls.allocate_code(size)
        except OSError:
            raise MemoryError from None
        # A daemon thread may still run the code while the interpreter exits.
        weakref.finalize(self, calls.free_code, self.address, size).atexit = False
        self.contents = memoryview((ctypes.c_ubyte * size).from_address(self.address)).cast("B")

    def seal(self) -> None:
        try:
            calls.make_executable(self.address, len(self.contents))
        except OSError as error:
            raise refusal(error.strerror) from None


def refusal(cause: object) -> UnsupportedError:
    return UnsupportedError(
        f"this process cannot load generated code ({cause}). It must be allowed to make memory "
        "executable, which SELinux or the hardened runtime of macOS may forbid"
    )
