"""`weft run --tag-output`."""

import array
import fcntl
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager
from pathlib import Path

import pytest
from ranks import BIN, DEADLINE, wait_until

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}


def command(ranks, script):
    """`script` is for the shell, or else a list of words."""
    words = ["sh", "-c", script] if isinstance(script, str) else script
    return [BIN / "weft", "run", "-n", str(ranks), "--tag-output", *words]


def python(code):
    return [sys.executable, "-c", code]


def run(ranks, script, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command(ranks, script), timeout=DEADLINE, env=ENVIRONMENT, **options)


@contextmanager
def job(ranks, script, **options):
    options = {**PIPES, **options}
    with subprocess.Popen(command(ranks, script), env=ENVIRONMENT, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(fd, ending):
    text = b""
    while not text.endswith(ending):
        assert select.select([fd], [], [], DEADLINE)[0], text
        byte = os.read(fd, 1)
        assert byte, text
        text += byte
    return text


def is_half_full(pipe):
    count = array.array("i", [0])
    fcntl.ioctl(pipe, termios.FIONREAD, count)
    return count[0] >= fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // 2


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def test_each_stream_keeps_its_lines():
    result = run(2, "echo hello; echo oops >/dev/stderr; (echo child; echo); printf last")
    assert result.returncode == 0
    assert sorted(result.stderr.splitlines()) == [b"[0] oops", b"[1] oops"]
    lines = result.stdout.splitlines(keepends=True)
    assert sorted(lines, key=lambda line: line[:3]) == [
        b"[%d] %s\n" % (rank, text)
        for rank in (0, 1)
        for text in (b"hello", b"child", b"", b"last")
    ]


def test_one_file_for_both_streams_keeps_their_order():
    script = "for i in $(seq 200); do echo $i; echo $i >&2; done"
    lines = run(1, script, stderr=subprocess.STDOUT).stdout.splitlines()
    assert lines == [b"[0] %d" % (i // 2) for i in range(2, 402)]


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        (b"", b""),
        (b"\xff\x00\x1b[1m\n", b"[0] \xff\x00\x1b[1m\n"),
        (b"a\r\nb\r\n", b"[0] a\r\n[0] b\r\n"),
        (b"10%\r20%\rdone\n", b"[0] 10%\r[0] 20%\r[0] done\n"),
        (b"\r10%\r20%", b"[0] \r[0] 10%\r[0] 20%\n"),
    ],
)
def test_bytes(written, shown):
    assert run(1, "cat", input=written).stdout == shown


def test_lines_written_in_pieces_do_not_mix():
    code = """
import os
letter = b"abcd"[int(os.environ["RANK"]) :][:1]
for pieces, size in [(7, 1)] * 300 + [(100, 30_000)]:
    for _ in range(pieces):
        os.write(1, letter * size)
    os.write(1, b"\\n")
"""
    lines = run(4, python(code)).stdout.splitlines()
    assert sorted(lines) == [
        b"[%d] " % rank + bytes([letter]) * size
        for rank, letter in enumerate(b"abcd")
        for size in [7] * 300 + [3_000_000]
    ]


def test_a_line_too_long_to_hold_is_written_as_it_comes():
    size = 65 << 20
    with job(1, f"head -c {size} /dev/zero; cat") as process:
        assert process.stdout.read(4 + size) == b"[0] " + bytes(size)
        assert process.communicate(b"end", timeout=DEADLINE)[0] == b"end\n"


def test_another_rank_does_not_overwrite_a_progress_bar(tmp_path):
    os.mkfifo(tmp_path / "go")
    script = r"if [ $RANK = 0 ]; then printf '10%%\r'; head -n 1; else cat go; fi"
    with job(2, script, cwd=tmp_path) as process:
        assert read_until(process.stdout.fileno(), b"\r") == b"[0] 10%\r"
        (tmp_path / "go").write_text("news\n")
        assert read_until(process.stdout.fileno(), b"news\n") == b"\n[1] news\n"
        assert process.communicate(b"20%\n", timeout=DEADLINE)[0] == b"[0] 20%\n"


@pytest.mark.parametrize("merged", [True, False])
def test_a_killed_ranks_output_comes_before_the_report(merged):
    """Its child keeps the pipes open."""
    script = "sleep 6000 & seq 30000; printf cut; printf dying >&2; kill -KILL $$"
    numbers = b"".join(b"[0] %d\n" % i for i in range(1, 30001))
    report = b"weft: rank 0 was killed by signal 9 (Killed)\n"
    result = run(1, script, stderr=subprocess.STDOUT if merged else subprocess.PIPE)
    assert result.returncode == 137
    assert (result.stdout, result.stderr) == (
        (numbers + b"[0] cutdying\n" + report, None)
        if merged
        else (numbers + b"[0] cut\n", b"[0] dying\n" + report)
    )


def test_a_child_that_writes_for_ever_does_not_keep_the_job():
    result = run(1, "setsid yes & echo done >&2", stdout=subprocess.DEVNULL)
    assert (result.returncode, result.stderr) == (0, b"[0] done\n")


def test_a_stuck_python_shows_its_lines():
    with job(1, python("import time; print('waiting'); time.sleep(6000)")) as process:
        assert read_until(process.stdout.fileno(), b"\n") == b"[0] waiting\n"


def test_a_reader_that_leaves_breaks_the_ranks_pipes():
    with job(2, ["yes"]) as process:
        assert process.stdout.readline() in (b"[0] y\n", b"[1] y\n")
        process.stdout.close()
        assert b"was killed by signal 13" in process.stderr.read()
        assert process.wait(DEADLINE) == 128 + signal.SIGPIPE


def test_a_failed_write_is_a_failure():
    with Path("/dev/full").open("wb") as full:
        result = run(1, "echo hello", stdout=full)
    assert result.returncode == 1
    assert result.stderr == b"weft: cannot write the ranks' output: No space left on device\n"


def test_a_slow_reader_of_a_pipe_that_does_not_block_loses_nothing():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with job(1, "seq 100000", stdout=writing), open(reading, "rb") as pipe:
        os.close(writing)
        wait_until(lambda: is_half_full(pipe))
        assert pipe.read().splitlines() == [b"[0] %d" % i for i in range(1, 100001)]


def test_a_stalled_reader_holds_up_neither_errors_nor_signals():
    script = "trap 'echo got it >&2' USR1; (trap '' USR1; echo up >&2; exec yes) & wait; wait"
    with job(1, script) as process:
        assert process.stderr.readline() == b"[0] up\n"
        wait_until(lambda: is_half_full(process.stdout))
        process.send_signal(signal.SIGUSR1)
        assert process.stderr.readline() == b"[0] got it\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE) == 130


def test_a_stalled_reader_does_not_hide_a_failure():
    with job(1, "yes & read line; exit 3") as process:
        wait_until(lambda: is_half_full(process.stdout))
        process.stdin.close()
        assert process.stderr.readline() == b"weft: rank 0 exited with status 3\n"
        process.terminate()
        assert process.wait(DEADLINE) == 3


def test_ctrl_z_loses_nothing():
    with job(1, "echo $$; exec cat") as process:
        pids = process.pid, int(read_until(process.stdout.fileno(), b"\n").split()[1])
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(state_of(pid) == "T" for pid in pids))
        process.send_signal(signal.SIGCONT)
        assert process.communicate(b"again\n", timeout=DEADLINE) == (b"[0] again\n", b"")
        assert process.returncode == 0


def test_on_a_terminal_ranks_have_one_and_prompts_show():
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, array.array("H", [24, 80, 0, 0]))
    script = "stty size <&2; printf 'name? '; head -n 1"
    with job(1, script, stdout=terminal, stderr=terminal) as process:
        assert read_until(screen, b"? ") == b"[0] 24 76\r\n[0] name? "
        process.communicate(b"weft\n", timeout=DEADLINE)
        assert read_until(screen, b"\n") == b"weft\r\n"
    os.close(screen)
    os.close(terminal)


def test_closed_standard_streams():
    script = ["sh", "-c", '"$@" <&- >&-', "sh", *command(2, "echo out; echo $RANK >&2")]
    result = subprocess.run(script, capture_output=True, timeout=DEADLINE)
    assert (result.returncode, sorted(result.stderr.splitlines())) == (0, [b"[0] 0", b"[1] 1"])


def under_ulimit(option, ranks, script):
    words = ["sh", "-c", f'ulimit {option} && exec "$@"', "sh", *command(ranks, script)]
    return subprocess.run(words, capture_output=True, timeout=DEADLINE)


def test_the_launcher_raises_only_its_own_limit_on_open_files():
    """Each rank's child keeps its pipes open."""
    result = under_ulimit("-Sn 40", 100, "ulimit -Sn; sleep 6000 &")
    assert result.returncode == 0
    assert sorted(result.stdout.splitlines()) == sorted(b"[%d] 40" % rank for rank in range(100))


def test_too_few_open_files():
    result = under_ulimit("-n 100", 100, "echo started")
    assert (result.returncode, result.stdout) == (126, b"")
    assert b"open files for 100 ranks: raise ulimit -Hn from 100" in result.stderr
