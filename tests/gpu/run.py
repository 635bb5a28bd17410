"""What `make test-gpu` and `make test-npu` run: it builds weft offline, and tests it on this
machine's devices.

It needs a Python with PyTorch, transformers, accelerate, pytest, pip, scikit-build-core, CMake and
Ninja, and for real NPUs torch_npu. It writes only to the build folder.
"""

import argparse
import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# Any other skip fails its part. Only a machine without a GPU can lack the driver.
EXCUSED_SKIP = re.compile(r"only the mock|no libcuda")
# A rank that crashes or hangs prints its whole stack.
FRAME_OF_THE_FIXTURE = re.compile(r"/(_pytest|pluggy|multiprocessing)/|^Extension modules")
# Most of a part's time goes to starting its libraries, so the parts of a stage run side by side.
# The tests of failures watch the clock, so they have a stage of their own, as the benchmarks do.
BUILDING, WORKING, FAILING, TIMING = range(4)
# As shares of the whole time, so that a hang leaves some to what follows it.
STAGE_ENDS_BY = {BUILDING: 0.4, WORKING: 0.62, FAILING: 0.82, TIMING: 1}
LONGEST_PART, LONGEST_CASE = 0.4, 0.2
MOST_RANKS = 3
# It fills the caches of the disk and of Python, and prints the library that PyTorch has loaded.
WARM_UP = """
import sys, pytest, torch, torch._dynamo, torch.distributed.fsdp
from transformers import GPT2LMHeadModel, LlamaForCausalLM, __version__
name, files = sys.argv[1], (line.split()[-1] for line in open("/proc/self/maps"))
library = next((each for each in files if f"/lib{name.lower()}.so" in each), f"no {name}")
print(f"Using PyTorch {torch.__version__}, transformers {__version__}, {library}")
"""

running = set()  # the processes that it has started


class Part(NamedTuple):
    c_tests: tuple[str, ...] = ()  # gpu_NAME or npu_NAME, as CTest knows them
    python_tests: tuple[str, ...] = ()  # tests/python/device_NAME_test.py
    stage: int = WORKING
    only_on: str = ""


PARTS = {
    "attention": Part((), ("attention", "attention_kernels", "attention_memory")),
    "collectives": Part(("collectives",), ("collectives",)),
    "batches": Part(("p2p",), ("batches", "releases")),
    "streams": Part(("streams",), ("streams", "status")),
    "transformers": Part((), ("transformers", "masks", "trainer")),
    "hybrid": Part((), ("hybrid",)),
    "inference": Part((), ("inference",)),
    "ddp": Part((), ("ddp",)),
    "fsdp2": Part((), ("fsdp2",)),
    "products": Part((), ("products",)),
    "recompute": Part((), ("recompute",)),
    "library": Part(("symbols", "costs"), only_on="GPU"),
    "graphs": Part(("graphs",), only_on="GPU"),
    "failures": Part(("failure",), (), FAILING),
    "outputs": Part(("outputs",), ("failures",), FAILING),
    "hccl": Part(("hccl",), ("npu", "mock_npu"), FAILING, only_on="NPU"),
    "bench": Part((), (), TIMING, only_on="GPU"),
}


class Result(NamedTuple):
    name: str
    problem: str  # empty if it passed
    tests: int
    seconds: float

    def __str__(self):
        outcome = f"FAILED: {self.problem}" if self.problem else "passed"
        return f"{self.name:<13}{self.tests:>5}{self.seconds:>9.0f}  {outcome}"


def count_gpus():
    """With the reason, if there are none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, "the driver, libcuda.so.1, is missing"
    count = ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0, f"the driver answered with CUDA error {error}"
    return count.value, "the driver lists none"


def count_npus():
    for name in ("libascendcl.so", "libacl_rt.so"):
        with contextlib.suppress(OSError):
            acl, count = ctypes.CDLL(name), ctypes.c_uint32()
            if error := acl.aclInit(None) or acl.aclrtGetDeviceCount(ctypes.byref(count)):
                return 0, f"ACL answered with error {error}"
            return count.value, "ACL lists none"
    return 0, "ACL, libascendcl.so, is missing: source CANN's set_env.sh"


class Vendor(NamedTuple):
    device: str
    library: str
    count_devices: Callable[[], tuple[int, str]]
    shares_devices: bool  # between ranks, and between the parts of a stage
    seconds: int  # for a run on real devices

    def parts(self):
        return [name for name, part in PARTS.items() if part.only_on in ("", self.device)]

    def fewest_devices(self):
        return 1 if self.shares_devices else MOST_RANKS

    def program(self, name):
        return f"{self.device.lower()}_{name}"


CUDA = Vendor("GPU", "NCCL", count_gpus, shares_devices=True, seconds=580)
ASCEND = Vendor("NPU", "HCCL", count_npus, shares_devices=False, seconds=3000)


def execute(command, environment, deadline, log):
    """Returns what went wrong, if anything, and the output, which it also appends to `log`."""
    with log.open("a+", errors="replace") as file:
        print("$", *command, file=file, flush=True)
        start = file.tell()
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        running.add(process)
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
            problem = f"exit status {status}" if status else ""
        except subprocess.TimeoutExpired:
            problem = "out of time"
        end(process)
        file.seek(start)
        return problem, file.read()


def end(process):
    """With whatever it has started. `weft run` first gets the chance to stop its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(3)
    running.discard(process)


def tally(output):
    """The tests that passed, and what is wrong with the rest, from the output of one program."""
    passed = int(["0", *re.findall(r"\b(\d+) passed", output)][-1])
    skips = re.findall(r"^(?:\d+: )?skipped: (.*)", output, re.MULTILINE)
    if unexcused := [each for each in skips if not EXCUSED_SKIP.search(each)]:
        return passed, f"skipped {unexcused[0]}"
    return passed, "" if passed or skips else "a program ran no test"


class Session:
    def __init__(self, folder, devices, is_mock, seconds, vendor=CUDA):
        self.folder, self.devices, self.is_mock, self.seconds = folder, devices, is_mock, seconds
        self.vendor, which = vendor, "mock" if is_mock else "real"
        self.began = time.monotonic()
        self.python, self.c_build = folder / "venv/bin/python", folder / "tests"
        self.verdicts = []
        self.for_c = {"WEFT_TEST_GPUS": which}  # for either vendor's programs
        path = self.python.parent, sysconfig.get_path("scripts"), os.environ["PATH"]
        self.environment = os.environ | {
            "PATH": os.pathsep.join(map(str, path)),
            "PYTHONPYCACHEPREFIX": str(folder / "pycache"),
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
            f"WEFT_TEST_{vendor.device}S": which,
            "WEFT_TEST_DEADLINE": str(int(LONGEST_CASE * seconds)),
            "NVIDIA_TF32_OVERRIDE": "0",  # the tolerances are those of float32
            "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        }
        if is_mock:  # the fewest that a real run may have
            self.environment.update(CUDA_VISIBLE_DEVICES="0", ASCEND_RT_VISIBLE_DEVICES="0,1,2")
        (folder / "logs").mkdir(parents=True, exist_ok=True)

    def new_log(self, name):
        (log := self.folder / "logs" / f"{name}.log").write_text("")
        return log

    def report(self, result, log):
        lines = log.read_text(errors="replace").splitlines() if result.problem else []
        tail = [line for line in lines if not FRAME_OF_THE_FIXTURE.search(line)][-60:]
        print(*tail, result, sep="\n", flush=True)
        return result

    def make_venv(self):
        """It sees this Python's packages, also if those are in a venv themselves."""
        venv.create(self.python.parents[1], clear=True, symlinks=True)
        [packages] = self.python.parents[1].glob("lib/python*/site-packages")
        (packages / "outer.pth").write_text("\n".join(filter(os.path.isdir, sys.path[1:])))

    def build(self, parts):
        self.make_venv()
        werror = f"WEFT_WERROR={os.environ.get('WERROR', 'OFF')}"
        install = [
            *(self.python, "-m", "pip", "--isolated", "install", "--no-index", "--no-deps"),
            *("--no-build-isolation", "--no-cache-dir", "--ignore-installed", ROOT),
            f"--config-settings=build-dir={self.folder / 'wheel'}",
            f"--config-settings=cmake.define.{werror}",
            "--config-settings=cmake.define.WEFT_ALL_KERNELS=OFF",
        ]
        configure = ["cmake", "-B", self.c_build, "-G", "Ninja", f"-D{werror}"]
        configure += ["-DWEFT_TESTS=ON", "-DWEFT_ALL_KERNELS=OFF"]
        # CMake would not look where the loader does, and NCCL's path comes with `for_c`.
        configure += ["-DWEFT_REAL_NCCL:STRING=libnccl.so.2"]
        configure += [
            "-UWEFT_REAL_DRIVER" if self.is_mock else "-DWEFT_REAL_DRIVER:STRING=libcuda.so.1"
        ]
        targets = [self.vendor.program(name) for part in parts for name in PARTS[part].c_tests]
        targets += ["gpu_bench"] if "bench" in parts else []
        compile_tests = ["cmake", "--build", self.c_build, "--target", *targets]
        jobs = {
            "build-package": [install],
            "build-tests": [configure, compile_tests] if targets else [],
            "imports": [[self.python, "-c", WARM_UP, self.vendor.library]],
        }

        def run(name):
            log, problem, output, deadline = self.new_log(name), "", "", self.deadline(BUILDING)
            for command in jobs[name]:
                if not problem:
                    problem, output = execute(command, self.environment, deadline, log)
            if name == "imports" and not problem:
                [(line, library)] = re.findall(r"(Using PyTorch .*, (.*))", output)
                print(line, flush=True)
                if os.path.isfile(library):  # a C program has no PyTorch to load it
                    self.for_c[f"WEFT_{self.vendor.library}_LIBRARY"] = library
            return self.report(Result(name, problem, 0, time.monotonic() - self.began), log)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(run, jobs))

    def deadline(self, stage, longest=LONGEST_PART):
        stage_end = self.began + STAGE_ENDS_BY[stage] * self.seconds
        return min(time.monotonic() + longest * self.seconds, stage_end)

    def tests(self, part):
        """Commands, each with its own variables."""
        for name in part.c_tests:
            only = f"^{self.vendor.program(name)}$"
            options = "--no-tests=error", "--verbose", "--tests-regex", only
            yield ["ctest", "--test-dir", self.c_build, *options], self.for_c
        for name in part.python_tests:
            options = "-p", "no:cacheprovider", "--capture=no", "--verbose", "--tb=line"
            yield [self.python, "-m", "pytest", *options, f"tests/python/device_{name}_test.py"], {}

    def benchmarks(self):
        """Likewise, by the names of their tables."""
        launch = [self.python.with_name("weft"), "run", "-n", str(max(2, self.devices))]
        python = [self.python, "tests/support/mock_cuda.py"] if self.is_mock else [self.python]
        versus_nccl = [*launch, *python, "bench/versus_nccl.py"]
        tiny, mock = (["--tiny"], ["--mock"]) if self.is_mock else ([], [])
        return {
            "versus_nccl": (versus_nccl, {}),
            "versus_nccl_blocking": ([*versus_nccl, "host"], {"NCCL_COMM_BLOCKING": "1"}),
            "attention_gpu": ([*python, "bench/attention_gpu.py", *tiny], {}),
            "nccl": ([*launch, self.c_build / "tests/gpu_bench", *mock], self.for_c),
        }

    def run(self, name):
        began, log, problems, tests = time.monotonic(), self.new_log(name), [], 0
        deadline = self.deadline(PARTS[name].stage)
        for command, variables in self.tests(PARTS[name]):
            problem, output = execute(command, variables | self.environment, deadline, log)
            passed, shortfall = tally(output)
            problems.append(problem or shortfall)
            tests += passed
        for table, (command, variables) in self.benchmarks().items() if name == "bench" else ():
            deadline = self.deadline(TIMING, LONGEST_CASE)
            problem, output = execute(command, self.environment | variables, deadline, log)
            (self.folder / f"{table}.md").write_text(output)
            print(output, flush=True)
            verdicts = [line for line in output.splitlines() if re.search("Verdict|target", line)]
            self.verdicts += verdicts
            problems.append(problem and f"{table}: {problem}")
            tests += not problem
        problem = next(filter(None, problems), "" if tests else "it ran no test")
        return self.report(Result(name, problem, tests, time.monotonic() - began), log)

    def run_all(self, parts):
        side_by_side = self.is_mock or self.vendor.shares_devices
        workers = max(1, len(os.sched_getaffinity(0)) // 4) if side_by_side else 1
        results = []
        with ThreadPoolExecutor(workers) as pool:
            for stage in (WORKING, FAILING, TIMING):
                results += pool.map(self.run, [p for p in parts if PARTS[p].stage == stage])
        return results


def stop(number, _frame):
    for process in list(running):
        end(process)
    os._exit(128 + number)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (all that apply)")
    devices = parser.add_mutually_exclusive_group()
    devices.add_argument("--gpus", choices=("real", "mock"), default="real")
    devices.add_argument("--npus", choices=("real", "mock"))
    parser.add_argument("--build", type=Path, default=ROOT / "build/gpu")
    parser.add_argument("--seconds", type=int, help="for all of it (580 on GPUs, else 3000)")
    parser.add_argument("--probe", action="store_true", help="only say if there is no device")
    arguments = parser.parse_args()
    vendor = ASCEND if arguments.npus else CUDA
    if unknown := set(arguments.parts) - set(vendor.parts()):
        parser.error(f"there is no part {min(unknown)!r}, only {', '.join(vendor.parts())}")
    return arguments, vendor


def shortage(vendor, devices, reason):
    if not devices:
        return f"no {vendor.device} was found: {reason}"
    if devices < vendor.fewest_devices():
        return (
            f"the tests need {vendor.fewest_devices()} {vendor.device}s and found {devices}: "
            f"{vendor.library} refuses two ranks on one"
        )
    return ""


def main():
    arguments, vendor = parse_arguments()
    parts = [part for part in vendor.parts() if part in (arguments.parts or PARTS)]

    is_mock = (arguments.npus or arguments.gpus) == "mock"
    devices, reason = (vendor.fewest_devices(), "") if is_mock else vendor.count_devices()
    if problem := shortage(vendor, devices, reason):
        print(problem)
    if problem or arguments.probe:
        return bool(problem)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, stop)
    seconds = arguments.seconds or (3000 if is_mock else vendor.seconds)
    session = Session(arguments.build.resolve(), devices, is_mock, seconds, vendor)
    hardware = f"{devices} {vendor.device}{'s' * (devices > 1)}"
    where = "the mock, which shows no speed" if is_mock else hardware
    print(f"Testing on {where}. The logs are in {session.folder / 'logs'}.", flush=True)
    results = session.build(parts)
    if not any(each.problem for each in results if each.name != "build-tests"):
        results += session.run_all(parts)

    failed = [each.name for each in results if each.problem]
    outcome = f"FAILED: {', '.join(failed)}" if failed else "All parts passed"
    lines = [
        *session.verdicts,
        f"{'Part':<13}Tests  Seconds  Result",
        *map(str, results),
        f"{outcome} on {where}, in {time.monotonic() - session.began:.0f} s.",
    ]
    (session.folder / "summary.txt").write_text(summary := "\n".join(lines) + "\n")
    print(f"\n{summary}", end="")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
