import errno
import zlib

import numpy as np
import pytest

from graphkiln.storage.bulk import HUGE_PAGE, fill
from graphkiln.system.parallel import in_parallel, stop_if_abandoned

CONTENTS = np.random.default_rng(0).bytes(9 * HUGE_PAGE + 77)


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("size", [1, 2 * HUGE_PAGE, len(CONTENTS)])
def test_any_number_of_threads_writes_the_same_file(tmp_path, threads, size):
    contents = memoryview(CONTENTS)[:size]
    with (tmp_path / "file").open("w+b") as file:
        checksum = fill(file, size, [contents[:5], contents[5:]], threads)
    assert (tmp_path / "file").read_bytes() == contents
    assert checksum == zlib.crc32(contents)


def test_a_full_disk_does_not_stop_the_jobs_around_the_write(tmp_path):
    def pieces():
        yield memoryview(CONTENTS)
        raise OSError(errno.ENOSPC, "No space left on device")

    def job():
        with (tmp_path / "file").open("w+b") as file, pytest.raises(OSError, match="No space"):
            fill(file, 2 * len(CONTENTS), pieces(), 2)
        stop_if_abandoned()
        return "went on"

    assert in_parallel([job], 2) == ["went on"]
