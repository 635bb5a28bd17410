"""Runs PyTorch's own back-end tests, from the installed package, on Gloo and on weft.

It fails unless weft passes every test that Gloo passes, and the CPU all-to-all tests that PyTorch
runs for MPI only. Arguments select the tests whose names contain one of them.

With --collectives it runs the tests of pytorch_collectives.txt on weft alone, and all must pass.
"""

import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import unittest
from collections import Counter
from pathlib import Path

RANKS = 2
DEADLINE = 600
SUITE = "torch.testing._internal.distributed.distributed_test"
fork = multiprocessing.get_context("fork")


class LikeGloo(str):
    """A back end's name that also takes the branches which the tests' bodies keep for Gloo."""

    def __eq__(self, other):
        return other in (str(self), "gloo")

    __hash__ = str.__hash__


def run_rank(suite, case, name, backend, rank, folder):
    with open(f"{folder}/log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    suite.BACKEND = os.environ["BACKEND"] = LikeGloo(backend)
    suite.torch.set_num_threads(1)
    report, _listener = fork.Pipe()
    case._run(rank, name, f"{folder}/store", report)


def run_test(suite, case, name, backend):
    from torch.testing._internal.common_distributed import TEST_SKIPS

    if getattr(getattr(case, name), "__unittest_skip__", False):
        return "skipped", ""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(f"{folder}/{part}")
        ranks = [
            fork.Process(target=run_rank, args=(suite, case, name, backend, rank, folder))
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + DEADLINE
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            if process.exitcode != 0:
                deadline = min(deadline, time.monotonic() + 2)
        codes = {process.exitcode for process in ranks}
        skips = {skip.exit_code for skip in TEST_SKIPS.values()}
        outcome = "passed" if codes == {0} else "skipped" if codes & skips else "failed"
        return outcome, Path(folder, "log").read_text()


def run_suite(posing_as, backends, wanted, results):
    """The suite picks its tests by the back end's name when imported: hence a process a name."""
    os.environ.update(
        BACKEND=posing_as, WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1"
    )
    suite = importlib.import_module(SUITE)
    case = type("Case", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    if hasattr(case, "mark_statically_skipped"):
        case.mark_statically_skipped()
    names = [name for name in unittest.defaultTestLoader.getTestCaseNames(case) if wanted(name)]
    gc.freeze()  # or each rank would visit, and so copy, all of these objects
    results.send(
        {
            backend: {name: run_test(suite, case, name, backend) for name in names}
            for backend in backends
        }
    )


def verdicts(*arguments):
    received, sent = fork.Pipe(duplex=False)
    fork.Process(target=run_suite, args=(*arguments, sent)).start()
    sent.close()
    return received.recv()


def run_recorded():
    lines = Path(__file__).with_name("pytorch_collectives.txt").read_text().splitlines()
    names = {line for line in lines if not line.startswith("#")}
    exchanges = {name for name in names if "all_to_all" in name}
    results = dict.fromkeys(names, ("missing", "This PyTorch has no such test."))
    results |= verdicts("gloo", ["weft"], (names - exchanges).__contains__)["weft"]
    return results | verdicts("mpi", ["weft"], exchanges.__contains__)["weft"]


def run_beside_gloo(parts):
    def selected(name):
        return any(part in name for part in parts or [""])

    both = verdicts("gloo", ["gloo", "weft"], selected)
    for backend, results in both.items():
        print(f"{backend}: {dict(Counter(outcome for outcome, _ in results.values()))}")
    required = {
        name: both["weft"][name]
        for name, (outcome, _) in both["gloo"].items()
        if outcome == "passed"
    }

    exchanges = verdicts(
        "mpi",
        ["weft"],
        lambda name: selected(name) and "all_to_all" in name and name not in required,
    )["weft"]
    exchanges = {name: result for name, result in exchanges.items() if result[0] != "skipped"}
    print(
        "weft, in MPI's all-to-all tests: "
        f"{dict(Counter(outcome for outcome, _ in exchanges.values()))}"
    )
    return required | exchanges


def main():
    importlib.import_module("torch._dynamo")  # once, instead of in every rank
    arguments = sys.argv[1:]
    required = run_recorded() if arguments == ["--collectives"] else run_beside_gloo(arguments)
    failures = {name: log for name, (outcome, log) in required.items() if outcome != "passed"}
    for name, log in failures.items():
        print(f"\nFAILED {name}: {required[name][0]}\n{log[-1500:]}")
    print(f"{len(required) - len(failures)} passed, {len(failures)} failed")
    return bool(failures) or not required


if __name__ == "__main__":
    sys.exit(main())
