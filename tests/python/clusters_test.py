"""Several hosts, under real launchers. Everything runs in namespaces that have no way out."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import backend_test
import failures_test
import pytest
import train_test
from ranks import BIN, DEADLINE, ROOT, run_ranks
from train_test import saved  # noqa: F401

import weft

LIBRARY = Path(weft.__file__).parent / "lib"
SUMS = [f"rank {rank}: there are 4 ranks, which add up to 6" for rank in range(4)]


@pytest.fixture(scope="module", autouse=True)
def needs_ucx():
    doctor = subprocess.run([BIN / "weft", "doctor"], capture_output=True, text=True)
    if "over UCX" not in doctor.stdout:
        pytest.skip("weft has no UCX here")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """examples/all_reduce.c, built as a user would."""
    program = tmp_path_factory.mktemp("example") / "all_reduce"
    library = [f"-L{LIBRARY}", f"-Wl,-rpath,{LIBRARY}", "-lweft"]
    source = [f"-I{ROOT / 'include'}", ROOT / "examples/all_reduce.c"]
    subprocess.check_call(["cc", *source, "-o", program, *library])
    return program


def beside_two_hosts(script):
    """Runs a shell script on the bridge between host0, at 10.77.0.1, and host1."""
    command = [ROOT / "tests/support/namespaces.sh", "2", "sh", "-ec", script]
    variables = os.environ | {"WEFT_TIMEOUT_MS": "60000", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as home:  # for the job's secret
        result = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
            env=variables | {"HOME": home},
        )
    if result.returncode == 77:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stderr
    return result.stdout


def on_both_hosts(command_of):
    first, second = (
        shlex.join(map(str, ["ip", "netns", "exec", f"host{host}", *command_of(host)]))
        for host in range(2)
    )
    return beside_two_hosts(f"{second} & {first}; wait $!")


def torchrun(host, ranks, *arguments):
    address = "10.77.0.1" if host else "localhost"  # PyTorch's store listens on both
    place = ["--nnodes=2", f"--node-rank={host}", f"--nproc-per-node={ranks}"]
    master = [f"--master-addr={address}", "--master-port=29500"]
    return [sys.executable, "-m", "torch.distributed.run", *place, *master, *arguments]


@pytest.mark.full
def test_training_under_torchrun(saved):  # noqa: F811
    script = [train_test.SCRIPT, "--model", saved / "llama", "--length=201", "--lr=3e-3", "--check"]
    train_test.assert_losses_agree_and_fall(on_both_hosts(lambda host: torchrun(host, 1, *script)))


def test_a_c_program_uses_the_store_of_torchruns_agent(example):
    output = on_both_hosts(lambda host: torchrun(host, 1 + 2 * host, "--no-python", example))
    assert sorted(output.splitlines()) == SUMS


def test_a_shared_directory_serves_one_run_after_another(example, tmp_path):
    def ranks_of(host):
        """Two ranks, three times over. In the last run all four are on one host."""
        start = f"WEFT_STORE={tmp_path} WEFT_SIZE=4 WEFT_RANK=$rank {example}"
        runs = [f"{host} {host + 2}", f"{2 - 2 * host} {3 - 2 * host}", "0 1 2 3" * host]
        wait = "for pid in $pids; do wait $pid || exit; done"
        return [
            "sh",
            "-c",
            "".join(
                f'pids=; for rank in {run}; do {start} & pids="$pids $!"; done; {wait}; '
                for run in runs
            ),
        ]

    assert sorted(on_both_hosts(ranks_of).splitlines()) == sorted(3 * SUMS)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
@pytest.mark.parametrize("hosts", [1, 2])
def test_a_c_program_under_mpirun(example, hosts):
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "4"]
    if hosts == 2:
        command += ["-x", "WEFT_STORE=tcp://10.77.0.1:29500", "sh", "-c"]
        command += ['exec ip netns exec "host$((OMPI_COMM_WORLD_RANK % 2))" "$0"']
    assert sorted(beside_two_hosts(shlex.join([*command, str(example)])).splitlines()) == SUMS


@pytest.mark.parametrize(
    ("backend", "labels", "hosts"), [("hosts", "aba", [0, 1, 0]), ("ucx", "aaa", [0, 1, 2])]
)
def test_a_group_takes_its_back_end_and_host_as_arguments(backend, labels, hosts):
    def rank_main(rank):
        with weft.Group(backend=backend, host_label=labels[rank]) as group:
            assert (group.backend, [group.host(peer) for peer in range(3)]) == (backend, hosts)

    run_ranks(3, rank_main)


@pytest.mark.parametrize(
    ("hosts", "test", "arguments"),
    [
        ("ucx", backend_test.test_collectives_match_gloo, {"size": 2, "async_op": True}),
        ("010", backend_test.test_collectives_match_gloo, {"size": 3, "async_op": False}),
        ("010", backend_test.test_sends_and_receives, {"size": 3}),
        ("011", failures_test.test_survivors_name_the_dead_rank_and_go_on, {"size": 3}),
        ("ucx", failures_test.test_ctrl_c_passes_through_pytorch, {"size": 2}),
    ],
)
def test_pytorch_over_loopback(hosts, test, arguments, monkeypatch):
    monkeypatch.setenv("WEFT_TEST_HOSTS", hosts)
    test(**arguments)


def test_a_large_job_starts_under_a_low_soft_limit_on_descriptors(example):
    """Rank 0 comes last, so that all the others are at its store at once."""
    output = beside_two_hosts(
        f"""ulimit -Sn 64
export WEFT_SIZE=68 WEFT_STORE=tcp://10.77.0.1:29500
for rank in $(seq 67 -1 0); do
    WEFT_RANK=$rank ip netns exec host$((rank % 2)) {example} &
done
wait"""
    )
    assert output.count("there are 68 ranks, which add up to 2278") == 68
