"""Ctrl-Z on `weft run` stops the ranks, and no timer of the job runs until it is continued."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from ranks import BIN, wait_until


def is_stopped(pid):
    return ") T " in Path(f"/proc/{pid}/stat").read_text()


@contextmanager
def job(*command):
    """Two ranks, each of which first prints its process's number."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [BIN / "weft", "run", "-n", "2", *command], text=True, **pipes
    ) as process:
        try:
            yield process, [int(process.stdout.readline()) for _ in range(2)]
        finally:
            process.kill()


# Rank 0 gets the standard input, and calls when that ends.
LATE = """
import os, sys, weft
group = weft.Group()
if group.rank == 1:
    work = group.barrier(async_op=True, timeout=1.5)
os.write(1, b"%d\\n" % os.getpid())
sys.stdin.read()
work.wait() if group.rank == 1 else group.barrier()
"""


def test_a_suspended_job_goes_on():
    with job(sys.executable, "-c", LATE) as (process, pids):
        start = time.monotonic()
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(map(is_stopped, [process.pid, *pids])))
        time.sleep(1.6)
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: not any(map(is_stopped, pids)))
        time.sleep(0.1)
        errors = process.communicate(timeout=60)[1]
        # Only a machine so slow that the job has run for its whole timeout may fail it.
        assert process.returncode == 0 or time.monotonic() - start > 1.6 + 1.3, errors


def test_the_time_to_report_a_failure_does_not_run():
    with job("sh", "-c", "echo $$; exec sleep 600") as (process, pids):
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(map(is_stopped, [process.pid, *pids])))
        os.kill(pids[0], signal.SIGKILL)
        assert "was killed by signal 9" in process.stderr.readline()
        time.sleep(1.2)
        assert is_stopped(pids[1])
        process.send_signal(signal.SIGCONT)
        assert process.wait(60) == 137
