"""`weft status` on real jobs that are stuck, on one host and on two."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from ranks import BIN, DEADLINE, FULL, ROOT, on_ranks, wait_until

SIZE = 4
PRELUDE = """
import os, signal, sys, threading, time, numpy as np, weft
x = np.ones(4)
def ready(): os.write(1, b"%s %d\\n" % (os.environ["WEFT_RANK"].encode(), os.getpid()))
def forever(): time.sleep(3600)
rank = int(os.environ["WEFT_RANK"])
"""
JOIN = "world = weft.Group()\n"


class Cluster:
    """Starts ranks and asks about them. With two hosts, each has its own network and its own PIDs,
    so that `weft status` sees nothing of the other host but its ports."""

    def __init__(self, hosts, folder, stack):
        self.stack, self.folder, self.pids = stack, folder, {}
        self.prefixes = [[]]
        if hosts == 2:
            network = self._hold([ROOT / "tests/support/namespaces.sh", "2"])
            own_pids = ["unshare", "--pid", "--kill-child", "--mount-proc"]
            self.prefixes = [
                self._hold([*network, "ip", "netns", "exec", f"host{host}", *own_pids], "-p")
                for host in range(2)
            ]

    def start(self, command, **options):
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def _hold(self, command, *flags):
        """Keeps the namespaces that `command` makes, and returns the prefix that enters them."""
        path = os.environ["PATH"] + ":/usr/sbin:/sbin"
        process = self.start(
            [*command, "sh", "-c", "echo; exec cat"], env=os.environ | {"PATH": path}
        )
        if not process.stdout.readline():
            pytest.skip("this needs the right to make namespaces")
        pid = process.pid
        while children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            pid = int(children[0])
        user = [] if os.getuid() == 0 else ["-U", "--preserve-credentials"]
        return ["nsenter", f"-t{pid}", "-n", "-m", *flags, *user]

    def prefix_of(self, rank):
        return self.prefixes[rank * len(self.prefixes) // SIZE]

    def run(self, script):
        """Returns when each rank has called ready()."""
        ranks = []
        for rank in range(SIZE):
            variables = {"WEFT_RANK": str(rank), "WEFT_SIZE": str(SIZE), "WEFT_INTERFACE": "eth0"}
            variables["WEFT_STORE"] = str(self.folder / "store")
            command = [*self.prefix_of(rank), sys.executable, "-c", PRELUDE + script]
            ranks.append(self.start(command, env=os.environ | variables))
        self.pids = dict(map(int, each.stdout.readline().split()) for each in ranks)
        self.since = time.monotonic()

    def ask(self, rank, *options):
        command = [*self.prefix_of(rank), BIN / "weft", "status", *options, str(self.pids[rank])]
        return subprocess.check_output(command, text=True, timeout=DEADLINE)

    def await_status(self, rank, condition):
        """The first answer that meets the condition. A full run also holds it to the 2 seconds."""
        answers = []

        def is_met():
            answers.append(json.loads(self.ask(rank, "--json")))
            return condition(answers[-1])

        try:
            wait_until(is_met, 60)
        finally:
            print(answers[-1:], f"after {time.monotonic() - self.since:.2f} s")
        assert not FULL or time.monotonic() - self.since < 2
        self.since = time.monotonic()
        return answers[-1]


@pytest.fixture(params=[1, 2], ids=["one_host", "two_hosts"])
def cluster(request, tmp_path):
    doctor = subprocess.run([BIN / "weft", "doctor"], capture_output=True, text=True)
    if request.param == 2 and "over UCX" not in doctor.stdout:
        pytest.skip("weft has no UCX here")
    with ExitStack() as stack:
        yield Cluster(request.param, tmp_path, stack)


@pytest.fixture
def host(tmp_path):
    with ExitStack() as stack:
        yield Cluster(1, tmp_path, stack)


def waits_of(answer):
    return {
        tuple(group["ranks"]): (group["operation"], group["waiting"], group["waiting_for"])
        for group in answer["groups"]
    }


def states_of(answer):
    return [rank["state"] for rank in answer["ranks"]]


def shows(waits):
    return lambda answer: waits_of(answer) == waits


WORLD = tuple(range(SIZE))
IDLE = (None, [], [])


def test_a_sleeping_rank_is_named_from_any_rank(cluster):
    cluster.run(JOIN + "world.barrier(); ready()\nforever() if rank == 3 else world.all_reduce(x)")
    for asked in (0, 3):
        answer = cluster.await_status(asked, shows({WORLD: ("all_reduce", [0, 1, 2], [3])}))
        assert states_of(answer) == ["waiting"] * 3 + ["running"]
        assert [rank["pid"] for rank in answer["ranks"]] == [cluster.pids[r] for r in WORLD]
        assert answer["groups"][0]["sequence"] == 2
        assert answer["cycles"] == []
    start = time.monotonic()
    time.sleep(0.3)
    slept = time.monotonic() - start
    later = json.loads(cluster.ask(0, "--json"))["groups"][0]["seconds"]
    assert slept <= later - answer["groups"][0]["seconds"] + 0.001
    assert later < slept + 60
    text = cluster.ask(0)
    assert re.search(r"all_reduce #2: ranks 0-2 have waited \d+\.\d s for rank 3\n", text)
    assert re.search(rf"rank 3 \(process {cluster.pids[3]} on .*\) is not waiting", text)


def test_a_stopped_rank_is_found_even_by_asking_it(cluster):
    cluster.run(
        JOIN
        + """
world.barrier(); ready()
if rank == 3: os.kill(os.getpid(), signal.SIGSTOP)
while True: world.all_reduce(x)
"""
    )
    for asked in (0, 3):
        cluster.await_status(
            asked,
            lambda answer: (
                waits_of(answer) == {WORLD: ("all_reduce", [0, 1, 2], [3])}
                and states_of(answer) == ["waiting"] * 3 + ["stopped"]
            ),
        )
    where = r"\(on 10.77.0.2\)" if len(cluster.prefixes) == 2 else r"\(process .*\)"
    assert re.search(rf"\nrank 3 {where} is stopped\n", cluster.ask(0))


def test_a_deadlock_between_two_subgroups_is_found(cluster):
    cluster.run(
        JOIN
        + """
first = world.subset([0, 1, 3]) if rank != 2 else None
second = world.subset([3, 1]) if rank in (1, 3) else None
world.barrier(); ready()
if rank == 3: second.all_reduce(x)
(first or world).barrier()
"""
    )
    waits = {
        WORLD: ("barrier", [2], [0, 1, 3]),
        (0, 1, 3): ("barrier", [0, 1], [3]),
        (3, 1): ("all_reduce", [3], [1]),
    }
    answer = cluster.await_status(2, lambda found: shows(waits)(found) and found["cycles"])
    assert [(each["deadlock"], sorted(each["ranks"])) for each in answer["cycles"]] == [
        (True, [1, 3])
    ]
    text = cluster.ask(0)
    assert "Deadlock" in text
    assert re.search(r"rank 3 waits in all_reduce #1 of group \w{8} for rank 1\n", text)


def test_a_group_on_the_other_host_and_a_receive_show(cluster):
    cluster.run(
        JOIN
        + """
pair = world.split(rank // 2)
world.barrier(); ready()
if rank == 0: world.recv(x, 2, tag=7)
if rank == 2: pair.broadcast(x, 0)
forever()
"""
    )
    waits = {WORLD: ("recv", [0], [2]), (0, 1): IDLE, (2, 3): ("broadcast", [2], [3])}
    assert cluster.await_status(1, shows(waits))["cycles"] == []
    assert "a receive with tag 7: rank 0 has waited" in cluster.ask(1)


def test_a_rank_that_is_late_for_a_subgroup_shows(cluster):
    cluster.run(JOIN + "ready()\nforever() if rank in (0, 3) else world.subset([1, 2, 3])")
    cluster.await_status(0, shows({WORLD: IDLE, (1, 2, 3): ("start-up", [1, 2], [3])}))


EXPIRED = """
work = world.recv(x, 1 - rank, async_op=True)
try: work.wait(timeout=0.1)
except weft.TimedOutError: pass
"""


@pytest.mark.parametrize(
    ("wait", "state", "is_deadlock"),
    [
        ("groups[rank].barrier(async_op=True).wait()", "waiting", True),
        ("world.recv(x, 1 - rank)", "waiting", True),
        ("world.recv(x, 1 - rank, async_op=True).wait()", "waiting", True),
        ("groups[rank].barrier(async_op=True).wait(timeout=500)", "waiting", False),
        ("work = groups[rank].barrier(async_op=True)", "running", False),
        ("threading.Thread(target=groups[rank].barrier).start()", "running", False),
        ("threading.Thread(target=world.recv, args=(x, 1 - rank)).start()", "running", False),
        (EXPIRED, "running", False),
    ],
)
def test_a_cycle_is_a_deadlock_only_if_it_blocks_the_main_threads(host, wait, state, is_deadlock):
    groups = "groups = [world.subset([0, 1]), world.subset([1, 0])]"
    host.run(f"{JOIN}if rank > 1: ready(); forever()\n{groups}\nready()\n{wait}\nforever()")
    answer = host.await_status(
        0, lambda found: found["cycles"] and states_of(found)[:2] == [state] * 2
    )
    assert [each["deadlock"] for each in answer["cycles"]] == [is_deadlock]
    assert ("Deadlock" in host.ask(0)) == is_deadlock


def test_each_send_and_receive_names_its_own_peers(host):
    host.run(
        JOIN
        + """
ready()
if rank == 0: world.recv(x, 1)
if rank == 1: world.recv(x, 3)
if rank == 2: world.batch_send_recv([weft.Recv(x, 0, tag=5), weft.Recv(x.copy(), 3, tag=9)])
forever()
"""
    )
    host.await_status(0, lambda found: states_of(found) == ["waiting"] * 3 + ["running"])
    lines = re.sub(r"waited \S+ s", "waited", host.ask(0)).splitlines()
    assert "  a receive with tag 0: rank 0 has waited for rank 1" in lines
    assert "  a receive with tag 0: rank 1 has waited for rank 3" in lines
    assert "  batch_send_recv: rank 2 has waited for ranks 0, 3" in lines


def test_an_idle_group_shows_its_last_call_and_an_ended_rank(cluster):
    cluster.run(JOIN + "world.all_reduce(x); ready()\nos._exit(0) if rank == 3 else forever()")
    for asked in (0, 2):
        cluster.await_status(asked, lambda found: states_of(found) == ["running"] * 3 + ["absent"])
        assert "no rank waits (last call: all_reduce #1)" in cluster.ask(asked)


def test_start_up_blames_no_rank_that_has_arrived(cluster):
    cluster.run("ready()\nforever() if rank == 2 else weft.Group()")

    def late_ranks(rank):
        command = [
            *cluster.prefix_of(rank),
            BIN / "weft",
            "status",
            "--json",
            str(cluster.pids[rank]),
        ]
        groups = json.loads(subprocess.run(command, capture_output=True).stdout or "{}").get(
            "groups"
        )
        return groups[0]["waiting_for"] if groups and groups[0]["operation"] else None

    wait_until(lambda: [late_ranks(0), late_ranks(3)] in ([[2], [2]], [[2], []], [[], [2]]), 60)


def test_a_rank_that_never_starts_is_named(host):
    host.run("ready()\nforever() if rank == 2 else weft.Group()")
    pid = str(host.pids[0])
    wait_until(lambda: subprocess.run([BIN / "weft", "status", pid]).returncode == 0)
    answer = host.await_status(0, shows({WORLD: ("start-up", [0, 1, 3], [2])}))
    assert answer["ranks"][2] == {"job": 0, "rank": 2, "state": "absent", "host": None, "pid": None}


def test_a_broken_group_shows_its_cause_as_text(host):
    reason = 'a "quoted"\\ é\n' + "é" * 300
    host.run(JOIN + f"world.barrier()\nif rank == 1: world.abort({reason!r})\nready(); forever()")
    error = host.await_status(0, lambda found: found["groups"][0]["error"])["groups"][0]["error"]
    assert error.startswith("rank 1 aborted the group: " + reason[:100])


def test_a_busy_job_shows_no_cycle_and_destroyed_groups_go(host):
    host.run(
        JOIN
        + """
ready()
while True:
    with world.split(rank % 2) as pair:
        pair.all_reduce(np.ones(1))
        time.sleep(0.06 * (rank == int(time.time() * 7) % 4))
        world.barrier()
"""
    )
    for _ in range(40):
        answer = json.loads(host.ask(0, "--json"))
        assert answer["cycles"] == []
        assert 1 <= len(answer["groups"]) <= 7
        assert set(states_of(answer)) <= {"waiting", "running"} or not FULL


@on_ranks(150)
def test_a_large_group_shows_all_its_late_ranks(group):
    def is_shown():
        command = [BIN / "weft", "status", "--json", str(os.getpid())]
        (found,) = json.loads(subprocess.check_output(command))["groups"]
        calls = [(call["operation"], call["waiting_for"]) for call in found["calls"]]
        return calls == [("barrier", [*range(70, 150)]), ("recv", [149])]

    if group.rank == 149:
        wait_until(is_shown, 50)
        for peer in range(70, 149):
            group.send(np.ones(1), peer)
    elif group.rank >= 70:
        group.recv(np.ones(1), 149)
    group.barrier()


LAUNCHED = """
world = weft.Group()
if rank == 0 and (child := os.fork()) == 0:
    sys.stdin.read()
    os._exit(0)
ready()
forever() if rank == 1 else world.barrier()
"""


@pytest.fixture
def launcher(host):
    """Three ranks, of which rank 0 has forked, as for a data loader."""
    script = "import os; os.environ['WEFT_RANK'] = os.environ['RANK']\n" + PRELUDE + LAUNCHED
    process = host.start([BIN / "weft", "run", "-n", "3", sys.executable, "-c", script])
    host.pids = dict(map(int, process.stdout.readline().split()) for _ in range(3))
    host.pids[-1], host.since = process.pid, time.monotonic()
    host.prefix_of = lambda _rank: []
    return process


def test_a_launcher_stands_for_its_job_which_has_no_socket_or_thread(host, launcher):
    answer = host.await_status(-1, shows({(0, 1, 2): ("barrier", [0, 2], [1])}))
    assert [rank["pid"] for rank in answer["ranks"]] == [host.pids[rank] for rank in range(3)]
    late = Path(f"/proc/{host.pids[1]}")
    assert not [fd for fd in (late / "fd").iterdir() if os.readlink(fd).startswith("socket:")]
    names = [(task / "comm").read_text() for task in (late / "task").iterdir()]
    assert not [name for name in names if name.startswith("weft-")]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can run a command as another user")
def test_another_user_may_not_ask(host, launcher):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        command = [shutil.copy(BIN / "weft", folder), "status", str(host.pids[0])]
        result = subprocess.run(command, capture_output=True, text=True, user=65534, cwd="/")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"only the user of process {host.pids[0]} may ask" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "status needs one PID"),
        (["1", "2"], 2, "but has 2"),
        (["12x"], 2, 'PID is "12x", but must be the number of a process'),
        (["--yaml", "1"], 2, "status has no option --yaml"),
        (["2147483647"], 1, "there is no process 2147483647"),
    ],
)
def test_bad_arguments_are_explained(arguments, status, message):
    result = subprocess.run([BIN / "weft", "status", *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_a_process_without_a_group_is_explained(host):
    process = host.start(["cat"])
    result = subprocess.run(
        [BIN / "weft", "status", str(process.pid)], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert f"process {process.pid} is in no group" in result.stderr
