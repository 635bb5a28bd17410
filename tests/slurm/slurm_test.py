"""The recipes of docs/slurm.md under a real Slurm. Run them with `make test-slurm`."""

import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from ranks import BIN, DEADLINE, ROOT

import weft

HERE = Path(__file__).parent
PAGE = (ROOT / "docs/slurm.md").read_text()
# A new block in the page needs a name here, and a test.
SRUN, C, HETEROGENEOUS, PYTORCH, TORCHRUN = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
SCRIPTS = {"c": C, "pytorch": PYTORCH, "torchrun": TORCHRUN}
NODES = "host0", "host1", "host2"
TWO_BY_TWO = ["host0", "host0", "host1", "host1"]
SHORT_TIMEOUT = 5

# A file that is named on pytest's command line is collected in spite of conftest.py.
assert "WEFT_TEST_SLURM" in os.environ, "run this within cluster.sh"


def run(command):
    result = subprocess.run(
        command,
        shell=True,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(condition):
    """Less often than in ranks.py, since most conditions here start a command."""
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def processes(*nodes):
    """The states of the nodes' processes, by their IDs."""
    states = {}
    for node in nodes:
        for pid in run(f"ip netns pids {node}").split():
            with suppress(FileNotFoundError, ProcessLookupError):
                states[int(pid)] = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    return states


def ranks_on(*nodes):
    """Their process IDs."""
    found = []
    for pid in processes(*nodes):
        with suppress(FileNotFoundError, ProcessLookupError):
            if "libweft" in Path(f"/proc/{pid}/maps").read_text() and not is_torchrun(pid):
                found.append(pid)
    return found


def is_torchrun(pid):
    return b"torchrun" in Path(f"/proc/{pid}/cmdline").read_bytes()


def assert_sums(output, job, nodes, event="finished"):
    """Rank r ran on nodes[r], weft saw the same hosts, and each rank has this job's sum."""
    size, hosts = len(nodes), list(dict.fromkeys(nodes))
    total = job * size * (size + 1) // 2
    assert sorted(re.findall(rf"^{event}: (.*)", output, re.MULTILINE)) == [
        f"rank {rank} of {size}, node {node}, host {hosts.index(node)}, sum {total}"
        for rank, node in enumerate(nodes)
    ], output


def assert_runs(command, nodes):
    """For a command that makes one job, and prints its output."""
    output = run(command)
    jobs = re.findall(r"^\d+", run("squeue --states=all --format=%i"), re.MULTILINE)
    assert_sums(output, max(map(int, jobs)), nodes)


class Job:
    """A batch job. If `held`, its ranks keep summing until `finish`."""

    def __init__(self, script, options="", held=False):
        Path("job.sh").write_text(script)
        if held:
            Path("hold").touch()
        self.id = int(run(f"sbatch --parsable --open-mode=append {options} job.sh"))

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", run(f"scontrol show job {self.id}"))[1]

    @property
    def output(self):
        path = Path(f"slurm-{self.id}.out")
        return path.read_text() if path.exists() else ""

    def has_ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "NODE_FAIL")

    def await_lines(self, event, count):
        def lines():
            return re.findall(rf"^{event}: (.*)\n", self.output, re.MULTILINE)

        wait_until(lambda: len(lines()) >= count or self.has_ended())
        assert len(lines()) == count, self.output
        return lines()

    def finish(self):
        Path("hold").unlink(missing_ok=True)
        wait_until(self.has_ended)
        assert self["JobState"] == "COMPLETED", self.output
        return self.output


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, prefix = tmp_path_factory.mktemp("build") / "program", weft.__path__[0]
    library = f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lweft"
    subprocess.check_call(["cc", f"-I{prefix}/include", HERE / "program.c", "-o", path, *library])
    return path


@pytest.fixture(autouse=True)
def idle_cluster(program, tmp_path, monkeypatch):
    """The test runs in a folder that has the recipes' programs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("WEFT_TIMEOUT_MS", "60000")
    shutil.copy(program, ".")
    shutil.copy(HERE / "train.py", ".")
    wait_until(lambda: run("sinfo --noheader --format='%D %t'") == "3 idle\n")
    yield
    run("scancel --partition=all")
    for node in NODES:
        if not processes(node):
            run(f"ip link set {node.replace('host', 'link')} up && {HERE}/cluster.sh boot {node}")


@pytest.fixture
def short_timeout(idle_cluster, monkeypatch):
    monkeypatch.setenv("WEFT_TIMEOUT_MS", str(1000 * SHORT_TIMEOUT))


def test_srun():
    assert_runs(SRUN, TWO_BY_TWO)


@pytest.mark.parametrize("name", SCRIPTS)
def test_two_jobs_share_nodes(name):
    jobs = [Job(SCRIPTS[name], "--nodelist=host[0-1]", held=True) for _ in range(2)]
    for job in jobs:
        job.await_lines("started", 4)
    assert len(ranks_on("host0")) == len(ranks_on("host1")) == 4
    for job in jobs:
        assert_sums(job.finish(), job.id, TWO_BY_TWO)


def test_the_stores_of_jobs_and_steps_are_open_at_once():
    """A store closes when its group has formed, so rank 1 comes late."""
    Path("late.sh").write_text(
        'until [ "$SLURM_PROCID" = 0 ] || [ -e go ]; do sleep 0.1; done; exec ./program'
    )
    step = "srun --exact --ntasks 2 --ntasks-per-node 1 --output %j.%s sh late.sh &\n"
    script = f"#!/bin/sh\n#SBATCH --nodelist host[0-1] --ntasks-per-node 2\n{2 * step}wait\n"
    jobs = Job(script), Job(script)
    outputs = {Path(f"{job.id}.{step}"): job for job in jobs for step in range(2)}

    def stores():
        return run("ss --net host0 -Hlt 'sport >= 20000 and sport <= 29999'").splitlines()

    wait_until(lambda: len(stores()) == 4 or any(job.has_ended() for job in jobs))
    assert len(stores()) == 4
    Path("go").touch()
    for path, job in outputs.items():
        job.finish()
        assert_sums(path.read_text(), job.id, NODES[:2])


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("--nodes 1 --ntasks 3", "000"),
        ("--nodes 1 --ntasks 1", "0"),
        ("--nodes 2 --ntasks 5", "00001"),
        ("--nodes 3 --ntasks-per-node 2 --distribution cyclic", "012012"),
        ("--nodes 2 --ntasks 8 --distribution plane=2", "00110011"),
        ("--nodelist host2,host0,host2,host1 --ntasks 4 --distribution arbitrary", "2021"),
        ("--nodelist host2,host1 --ntasks-per-node 1", "12"),
        ("--nodelist host0,host2 --ntasks-per-node 1", "02"),
        ("--nodes 2 --ntasks-per-node 2 --mpi pmi2", "0011"),
        ("--nodes 2 --ntasks-per-node 2 --mpi pmix", "0011"),
        ("--nodes 2 --ntasks-per-node 2 --mpi cray_shasta", "0011"),
    ],
)
def test_layouts_and_plug_ins(options, nodes):
    assert_runs(f"srun {options} ./program", [f"host{digit}" for digit in nodes])


def test_a_heterogeneous_job():
    assert_runs(HETEROGENEOUS, ["host2", "host2", "host0"])


def test_a_batch_script_and_its_step_are_groups_of_their_own():
    job = Job(
        """#!/bin/sh -e
#SBATCH --nodes 3 --ntasks-per-node 4
./program >alone
srun --nodes 2 --ntasks 2 --ntasks-per-node 1 --relative 1 --preserve-env ./program >part
"""
    )
    job.finish()
    assert_sums(Path("alone").read_text(), job.id, NODES[:1])
    assert_sums(Path("part").read_text(), job.id, NODES[1:])


@pytest.mark.parametrize("start", ["srun", "WEFT_SIZE=1"])
def test_a_job_that_a_task_submits(start):
    submit = f"sbatch --wait --output out --nodelist host2 --ntasks 1 --wrap '{start} ./program'"
    Path("task.sh").write_text(f'[ "$SLURM_PROCID" = 0 ] || {{ {submit} && cat out; }}')
    assert_runs("srun --nodes 1 --ntasks 2 sh task.sh", ["host2"])


def leftovers():
    """slurmstepd outlives its job for a moment."""
    wait_until(lambda: "slurmstepd" not in run("ps -eo comm"))
    sockets = [run(f"ss --net {node} --no-header --listening --tcp --unix") for node in NODES]
    listeners = [sorted(line.split()[4] for line in each.splitlines()) for each in sockets]
    return set(processes(*NODES)), listeners, os.listdir("/dev/shm")


@pytest.mark.parametrize("name", SCRIPTS)
def test_scancel_leaves_nothing(name):
    before = leftovers()
    job = Job(SCRIPTS[name], held=True)
    job.await_lines("started", 4)
    assert len(ranks_on(*NODES)) == 4
    run(f"scancel {job.id}")
    wait_until(job.has_ended)
    assert job["JobState"] == "CANCELLED"
    assert leftovers() == before


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_suspension_longer_than_the_timeout_does_no_harm(name, short_timeout):
    job = Job(SCRIPTS[name], held=True)
    job.await_lines("started", 4)
    ranks = ranks_on(*NODES)

    def states():
        return [state for pid, state in processes(*NODES).items() if pid in ranks]

    run(f"scontrol suspend {job.id}")
    wait_until(lambda: states() == 4 * ["T"] or job.has_ended())
    time.sleep(SHORT_TIMEOUT + 2)
    assert states() == 4 * ["T"], job.output
    run(f"scontrol resume {job.id}")
    assert_sums(job.finish(), job.id, TWO_BY_TWO)


@pytest.mark.parametrize("name", ["c", "pytorch"])
def test_survivors_name_a_killed_rank(name):
    job = Job(SCRIPTS[name], held=True)
    job.await_lines("started", 4)
    [victim] = [
        pid
        for pid in ranks_on("host1")
        if b"\0SLURM_PROCID=3\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    ]
    os.kill(victim, signal.SIGKILL)
    for error in job.await_lines("failed", 3):
        assert re.search(r"rank 3 died.* but rank [012] needed it in all_reduce #", error)
    wait_until(job.has_ended)
    assert job["JobState"] == "FAILED"


def start_and_lose_host1(script):
    job = Job(script, held=True)
    job.await_lines("started", 4)
    assert_sums(job.output, job.id, TWO_BY_TWO, "started")
    # As in a power cut: without its link, the node cannot close its connections.
    run("ip link set link1 down")
    for pid in processes("host1"):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return job


def assert_runs_again(job):
    assert_sums(job.finish(), job.id, ["host0", "host0", "host2", "host2"])
    assert job["Restarts"] == "1"
    assert run("sinfo --noheader --nodes=host1 --format=%E") == "Not responding\n"


def test_survivors_name_a_dead_nodes_ranks_and_slurm_requeues_the_job(short_timeout):
    job = start_and_lose_host1(PYTORCH)
    for error in job.await_lines("failed", 2):
        assert re.search(r"rank [01] timed out in all_reduce #\d+ \(its timeout is 5 s\)", error)
        assert re.search(r"rank [23] \(no answer: stopped or cut off\)", error)
    assert_runs_again(job)


def test_slurm_notices_a_dead_node_before_a_long_timeout(monkeypatch):
    monkeypatch.delenv("WEFT_TIMEOUT_MS")
    job = start_and_lose_host1(C)
    assert_runs_again(job)
    assert "DUE TO NODE FAILURE" in job.output
