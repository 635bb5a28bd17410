import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import BIN, DEADLINE, wait_until

WEFT = BIN / "weft"


def weft_run(*arguments, **options):
    return subprocess.run(
        [WEFT, "run", *arguments], capture_output=True, text=True, timeout=DEADLINE, **options
    )


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_ranks_get_their_ranks_and_arguments_as_typed():
    script = 'echo "$WEFT_RANK $RANK $LOCAL_RANK $WEFT_SIZE $WORLD_SIZE $MASTER_ADDR $1 [$(cat)]"'
    result = weft_run("-n", "3", "sh", "-c", script, "sh", "$HOME; -n", input="typed")
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == [
        f"{r} {r} {r} 3 3 127.0.0.1 $HOME; -n [{'' if r else 'typed'}]" for r in range(3)
    ]


def shares(*options):
    script = """
import os
words = [os.environ["OMP_NUM_THREADS"], *map(str, os.sched_getaffinity(0))]
os.write(1, " ".join(words).encode() + b"\\n")
"""
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    lines = weft_run(*options, sys.executable, "-c", script, env=environment).stdout.splitlines()
    return [(int(threads), sorted(map(int, cpus))) for threads, *cpus in map(str.split, lines)]


def test_each_rank_gets_its_share_of_the_cores():
    cpus = sorted(os.sched_getaffinity(0))
    bound = shares("-n", str(min(2, len(cpus))))
    assert sorted(cpu for _, share in bound for cpu in share) == cpus
    assert all(1 <= threads <= len(share) for threads, share in bound)
    assert [share for _, share in shares("-n", "2", "--no-bind")] == [cpus] * 2
    if len(cpus) < 16:
        assert shares("-n", str(len(cpus) + 1)) == [(1, cpus)] * (len(cpus) + 1)


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("exit 7", 7, "rank 1 exited with status 7"),
        ("kill -SEGV $$", 139, "rank 1 was killed by signal 11 (Segmentation fault)"),
    ],
)
def test_a_failure_stops_the_rest(ending, status, message):
    result = weft_run("-n", "3", "sh", "-c", f"ulimit -c 0; [ $RANK = 1 ] && {ending}; sleep 6000")
    assert result.returncode == status
    assert result.stderr.splitlines() == [
        f"weft: {message}",
        "weft: stopping the 2 remaining ranks",
    ]


def test_a_rank_that_ignores_the_request_is_killed(tmp_path):
    os.mkfifo(tmp_path / "ready")
    script = "trap '' TERM; [ $RANK = 0 ] && cat ready && exit 3; : >ready; sleep 6000"
    result = weft_run("-n", "2", "sh", "-c", script, cwd=tmp_path)
    assert result.returncode == 3
    assert "killing the 1 remaining rank" in result.stderr


def test_many_failures_are_counted():
    result = weft_run("-n", "200", "--keep-going", "false")
    *reports, total = result.stderr.splitlines()
    assert (result.returncode, len(reports), total) == (1, 16, "weft: 200 ranks failed in all")


def test_a_signal_ends_the_start():
    """Rank 0 signals the supervisor, which would otherwise start all ranks first."""
    script = "trap '' TERM; [ $RANK = 0 ] && kill $PPID; echo started"
    result = weft_run("-n", "500", "sh", "-c", script)
    assert result.returncode == 128 + signal.SIGTERM
    assert result.stdout.count("started") < 400


@pytest.mark.parametrize(
    ("ranks", "message"),
    [(50, "50 ranks need at least 52 processes"), (18, "too many processes and threads")],
)
def test_too_few_processes(ranks, message):
    """A process of the same user takes one of the 20. Linux does not hold root to the limit."""
    user = {"user": 54321} if os.getuid() == 0 else {}
    with WEFT.open("rb") as program, subprocess.Popen(["cat"], stdin=subprocess.PIPE, **user):
        result = subprocess.run(
            [f"/proc/self/fd/{program.fileno()}", "run", "-n", str(ranks), "sleep", "6000"],
            pass_fds=[program.fileno()],  # that user may have no way to its folder
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NPROC, (20, 20)),
            env={"PATH": os.defpath},
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            **user,
        )
    assert result.returncode == 126
    assert f"{message}: raise ulimit -u from 20" in result.stderr


# Without --keep-going, the victim has one second to report.
@pytest.mark.parametrize("options", [["--keep-going"], pytest.param([], marks=pytest.mark.full)])
def test_the_status_is_the_culprits_not_the_victims(options):
    script = "import sys, weft; g = weft.Group(); g.barrier() if g.rank == 0 else sys.exit(9)"
    result = weft_run("-n", "2", *options, sys.executable, "-c", script)
    assert result.returncode == 9
    assert "weft.PeerLostError: rank 1 died or exited" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-n", "2", "no-such-program"], 127, 'cannot run "no-such-program"'),
        (["-n", "2", "/dev/null"], 126, "Permission denied"),
        (["-n", "0", "true"], 2, '-n is "0", but must be a whole number from 1 to 4096'),
        (["-n", "2x", "true"], 2, '-n is "2x"'),
        (["-n", "2"], 2, "needs a command"),
        (["true"], 2, "needs -n"),
        (["-n"], 2, "-n needs a value"),
        (["--fast", "true"], 2, "no option --fast"),
    ],
)
def test_bad_usage(arguments, status, message):
    result = weft_run(*arguments)
    assert result.returncode == status
    assert message in result.stderr


# Each rank starts a daemon, says who they are, and waits for a rank that never calls.
WAITING = """
import os, subprocess, time, weft
group = weft.Group()
daemon = subprocess.Popen(["sleep", "6000"], start_new_session=True, stdout=subprocess.DEVNULL)
try:
    os.write(1, f"{os.getppid()} {os.getpid()} {daemon.pid}\\n".encode())
    group.barrier() if group.rank == 0 else time.sleep(6000)
except KeyboardInterrupt:
    time.sleep(0.3)  # a second signal would end this
    os.write(1, b"interrupted\\n")
"""


@pytest.fixture
def job():
    command = [WEFT, "run", "-n", "2", sys.executable, "-c", WAITING]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            rows = [[int(pid) for pid in process.stdout.readline().split()] for _ in range(2)]
            for _, rank, _ in rows:  # a file there would outlive a kill
                assert "/dev/shm/" not in Path(f"/proc/{rank}/maps").read_text()
            yield process, rows
            process.wait(DEADLINE)
        finally:
            process.kill()
    wait_until(lambda: not any(is_running(pid) for row in rows for pid in row))


def test_ctrl_c_reaches_every_rank_once(job):
    process, _ = job
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.communicate(timeout=DEADLINE)[0] == "interrupted\n" * 2
    assert process.returncode == 130


@pytest.mark.parametrize("victim", ["command", "supervisor", "ranks"])
def test_nothing_survives_a_kill(job, victim):
    process, rows = job
    for pid in {
        "command": [process.pid],
        "supervisor": [rows[0][0]],
        "ranks": [row[1] for row in rows],
    }[victim]:
        os.kill(pid, signal.SIGKILL)
    assert process.wait(DEADLINE) in (137, -signal.SIGKILL)
