"""Only the job's own ranks join. Hosts are labels, and all ports are on loopback."""

import contextlib
import multiprocessing
import os
import random
import secrets
import select
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist
from ranks import BIN, DEADLINE, run_ranks, wait_until

import weft
import weft.torch

ADVICE = "turned away.*give every rank the same WEFT_KEY"
fork = multiprocessing.get_context("fork")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def set_variables(**variables):
    del os.environ["WEFT_KEY"], os.environ["WEFT_RANK"], os.environ["WEFT_SIZE"]
    os.environ.update({name: str(value) for name, value in variables.items() if value})


def join_and_sum(rank, size=2, **options):
    with weft.Group(rank, size, **{"host_label": str(rank), **options}) as group:
        group.all_reduce(total := np.full(1, rank + 1))
        assert total[0] == size * (size + 1) // 2
        return group.backend


@pytest.mark.parametrize("source", ["WEFT_KEY", "home", "mpirun", "srun"])
def test_a_stranger_at_wefts_store_is_turned_away(source, tmp_path):
    """Process 2 asks to be rank 1 before that comes. Under srun it is of another step."""
    store, refused = f"tcp://127.0.0.1:{free_port()}", fork.Event()
    keys = [secrets.token_hex(32)] * 2 + [secrets.token_hex(32)]

    def rank_main(rank):
        home = tmp_path / str({"home": rank // 2, "srun": 0}.get(source, rank))
        home.mkdir(exist_ok=True)
        set_variables(WEFT_STORE=store, HOME=home, WEFT_KEY=source == "WEFT_KEY" and keys[rank])
        if source == "mpirun":
            os.environ["OMPI_COMM_WORLD_SIZE"] = "2"
            os.environ.update(OMPI_MCA_orte_precondition_transports=keys[rank][:32])
        if source == "srun":
            os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_STEP_ID=str(rank // 2))
        if rank == 2:
            with pytest.raises(weft.RefusedError, match=ADVICE):
                join_and_sum(1)
            refused.set()
        elif rank == 0 or refused.wait(DEADLINE):
            assert join_and_sum(rank) == "hosts"
        assert (home / ".weft/key").exists() == (source in ("home", "srun"))

    run_ranks(3, rank_main)


def test_hosts_that_share_no_home_are_told_on_both_sides(tmp_path):
    port, key, refused = free_port(), secrets.token_hex(32), fork.Event()

    def rank_main(rank):
        (home := tmp_path / str(rank)).mkdir()
        set_variables(MASTER_ADDR="127.0.0.2", MASTER_PORT=port, HOME=home)
        with pytest.raises(weft.RefusedError if rank else weft.TimedOutError, match=ADVICE):
            join_and_sum(rank, timeout=DEADLINE if rank else 2)
        refused.wait(DEADLINE) if rank else refused.set()
        os.environ["WEFT_KEY"] = key
        assert join_and_sum(rank) == "hosts"

    run_ranks(2, rank_main)


def relay(listener, port, recording):
    """Passes connections on to the port, and keeps all their bytes."""
    partners = {}
    while True:
        for ready in select.select([listener, *partners], [], [])[0]:
            with contextlib.suppress(OSError, KeyError):
                if ready is listener:
                    with listener.accept()[0] as near:
                        far = socket.create_connection(("127.0.0.1", port))
                        partners[far] = near.dup()
                        partners[partners[far]] = far
                elif data := ready.recv(4096):
                    recording += data
                    partners[ready].sendall(data)
                else:
                    partners.pop(partners.pop(ready)).close()


def test_the_secret_does_not_cross_the_network():
    port, key = free_port(), secrets.token_hex(32)

    def rank_main(rank):
        listener, recording = socket.create_server(("127.0.0.1", 0)), bytearray()
        threading.Thread(target=relay, args=(listener, port, recording), daemon=True).start()
        set_variables(
            WEFT_STORE=f"tcp://127.0.0.1:{listener.getsockname()[1] if rank else port}",
            WEFT_KEY=key,
        )
        join_and_sum(rank)
        assert rank == 0 or b"weft-hub" in recording
        for word in (key[i : i + 16] for i in range(0, 64, 16)):
            forms = word.encode(), bytes.fromhex(word), bytes.fromhex(word)[::-1]
            assert not any(form in recording for form in forms)

    run_ranks(2, rank_main)


@pytest.mark.parametrize("has_key", [False, True])
def test_a_given_store_needs_no_secret_but_heeds_one(has_key, tmp_path):
    """With a key, process 2 has none, and has been waiting as rank 1 since before the others."""
    key, has_come = secrets.token_hex(32), fork.Event()

    def rank_main(rank):
        set_variables(HOME="/dev/null", WEFT_KEY=has_key and rank < 2 and key)
        store = dist.FileStore(str(tmp_path / "store"))

        def as_stranger(name, value):
            stored = store.compare_set(name, "", value).decode()
            if name == "weft-host":
                has_come.set()
                store.wait(["done"])
            return stored

        if rank < 2:
            assert not has_key or has_come.wait(DEADLINE)
            assert join_and_sum(rank, store=store) == "hosts"
            store.set("done", "yes")
        elif has_key:
            with pytest.raises(weft.TimedOutError, match=ADVICE):
                join_and_sum(1, store=as_stranger, timeout=0.3)

    run_ranks(3, rank_main)


def entries(store, name):
    return [key.removesuffix(name) for key in store.list_keys() if key.endswith(name)]


def test_whoever_reads_the_store_cannot_join_later_groups(tmp_path):
    """Process 2 has the second group's part of the store, as its rank 1."""
    has_come, has_formed = fork.Event(), fork.Event()

    def rank_main(rank):
        set_variables(HOME="/dev/null", WEFT_HOST_LABEL=f"host{rank}")
        store = dist.FileStore(str(tmp_path / "store"))
        if rank < 2:
            dist.init_process_group("weft", store=store, rank=rank, world_size=2)
            assert rank == 0 or has_come.wait(DEADLINE)
            dist.barrier(dist.new_group(timeout=timedelta(seconds=60)))
            has_formed.set()
            return
        wait_until(lambda: entries(store, "/weft-secret"))
        [part] = entries(store, "/weft-secret")
        with pytest.raises(weft.TimedOutError, match=ADVICE):
            join_and_sum(1, store=dist.PrefixStore(part, store), job_ranks=[0, 1], timeout=0.5)
        has_come.set()
        assert has_formed.wait(DEADLINE)

    run_ranks(3, rank_main)


def listening_ports():
    ports = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as s,
        ):
            is_tcp = s.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET
            if is_tcp and s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                ports.append(s.getsockname()[1])
    return ports


def test_garbage_at_every_port_of_a_rank_stops_nothing():
    def rank_main(rank):
        rng = random.Random(rank)
        with weft.Group(backend="ucx") as group, contextlib.ExitStack() as connections:
            ports = listening_ports()
            assert len(ports) == 2  # weft's and UCX's
            for port in 100 * ports:
                line = connections.enter_context(socket.create_connection(("127.0.0.1", port)))
                line.sendall(rng.randbytes(rng.choice([0, 3, 48, 2000])))
                group.all_reduce(total := np.ones(1))
                assert total[0] == 2
            group.split(0).barrier()

    run_ranks(2, rank_main)


def run_python(script, *arguments, **variables):
    command = [BIN / "weft", "run", "-n", *arguments[:1], sys.executable, "-c", script]
    variables = os.environ | {"WEFT_INTERFACE": "lo", "WEFT_TIMEOUT_MS": "60000"} | variables
    return subprocess.Popen([*command, *arguments[1:]], stdout=subprocess.PIPE, env=variables)


def test_one_host_under_weft_run_needs_no_library_and_no_home():
    script = """
import weft
with weft.Group() as group:
    group.barrier()
    assert "gcrypt" not in open("/proc/self/maps").read()
"""
    with run_python(script, "2", HOME="/dev/null", WEFT_GCRYPT_LIBRARY="none") as job:
        assert job.wait(DEADLINE) == 0


@pytest.mark.parametrize("key", ["", "ab" * 32])
def test_jobs_that_were_started_apart_can_join(key, tmp_path):
    """Each has a key from `weft run`, or else the user's, under which their own groups differ."""
    script = """
import os, sys, weft
weft.Group().barrier()
os.environ["WEFT_STORE"] = sys.argv[2]
weft.Group(int(sys.argv[1]) + int(os.environ["RANK"]), 4).barrier()
"""
    store = f"tcp://127.0.0.1:{free_port()}"
    jobs = [run_python(script, "2", n, store, HOME=str(tmp_path), WEFT_KEY=key) for n in "02"]
    assert [job.communicate(timeout=DEADLINE) and job.returncode for job in jobs] == [0, 0]
    assert Path(tmp_path, ".weft").exists() == (not key)


@pytest.mark.parametrize("launcher", ["WEFT_SIZE", "WORLD_SIZE"])
def test_two_jobs_with_one_key_do_not_mix(launcher):
    """Processes 0 and 3, of different jobs, come first."""
    ports, key = [free_port(), free_port()], secrets.token_hex(32)

    def rank_main(process):
        job, rank = divmod(process, 2)
        set_variables(
            WEFT_KEY=key, MASTER_ADDR="127.0.0.1", MASTER_PORT=ports[job], **{launcher: 2}
        )
        time.sleep(0.2 * (job != rank))
        with weft.Group(rank, 2) as group:
            group.all_reduce(total := np.full(1, job))
            assert total[0] == 2 * job

    run_ranks(4, rank_main)


def test_the_doctor_finds_a_readable_key(tmp_path):
    (tmp_path / ".weft").mkdir()
    (key := tmp_path / ".weft/key").write_text("ab" * 32)
    key.chmod(0o644)
    variables = os.environ | {"HOME": str(tmp_path), "WEFT_KEY": ""}
    doctor = subprocess.run([BIN / "weft", "doctor"], capture_output=True, text=True, env=variables)
    assert doctor.returncode == 1 and f"PROBLEM: {key} has the mode 644" in doctor.stdout


def test_a_missing_library_is_named():
    def rank_main(_rank):
        set_variables(WEFT_STORE=f"tcp://127.0.0.1:{free_port()}", WEFT_KEY="ab" * 32)
        os.environ["WEFT_GCRYPT_LIBRARY"] = "/dev/null/libgcrypt.so"
        with pytest.raises(weft.Error, match="needs libgcrypt: install libgcrypt20"):
            weft.Group(0, 2)

    run_ranks(1, rank_main)
