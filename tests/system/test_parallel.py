import sys
import threading
import time
from functools import partial

import pytest
from support.systems import press_ctrl_c

from graphkiln.system.parallel import in_parallel, stop_if_abandoned


@pytest.mark.parametrize("threads", [1, 3, 20])
@pytest.mark.parametrize("count", [0, 1, 9])
def test_results_come_in_order(threads, count):
    assert in_parallel([partial(pow, n, 2) for n in range(count)], threads) == [n * n for n in range(count)]


def test_jobs_overlap():
    meeting = threading.Barrier(2, timeout=60)
    assert sorted(in_parallel([meeting.wait, meeting.wait], 2)) == [0, 1]


def test_an_interruption_starts_no_more_jobs():
    def interrupted():
        raise KeyboardInterrupt

    started = []
    with pytest.raises(KeyboardInterrupt):
        in_parallel([interrupted, partial(started.append, 1)], 1)
    assert not started


def test_ctrl_c_waits_for_no_job_and_reaches_those_within_one():
    resume, stopped = threading.Event(), threading.Event()

    def long_job():
        press_ctrl_c()
        assert resume.wait(60)
        with pytest.raises(RuntimeError, match="nobody is waiting"):
            stop_if_abandoned()
        stopped.set()

    with pytest.raises(KeyboardInterrupt):
        in_parallel([partial(in_parallel, [long_job], 1)], 1)
    resume.set()
    assert stopped.wait(60)
    assert in_parallel([stop_if_abandoned], 1) == [None]


def test_the_caller_does_all_if_no_thread_can_be_had(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert in_parallel([int, str], 2) == [0, ""]


def test_threads_take_shorter_turns_only_while_the_jobs_run():
    usual = sys.getswitchinterval()
    inner, outer = in_parallel(
        [lambda: in_parallel([sys.getswitchinterval] * 2, 2), sys.getswitchinterval], 2
    )
    assert max(*inner, outer) < usual == sys.getswitchinterval()


def test_nested_calls_share_the_threads_of_the_outermost():
    working, most, lock = set(), [], threading.Lock()
    all_started = threading.Barrier(2)

    def work(name):
        with lock:
            working.add(name)
            most.append(len(working))
        time.sleep(0.01)
        with lock:
            working.remove(name)

    def nest(prefix):
        all_started.wait()
        in_parallel([partial(work, (prefix, number)) for number in range(8)], 2)

    in_parallel([partial(nest, "a"), partial(nest, "b")], 2)
    assert len(most) == 16 and max(most) <= 2
