"""Each way to install, outside the checkout. The builds are not optimised, to save minutes."""

import os
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest
from models import save_small_models
from ranks import BIN, DEADLINE, FULL, ROOT

QUICK = (
    "--no-build-isolation",
    "--no-deps",
    "--config-settings=cmake.build-type=Debug",
    "--config-settings=cmake.define.WEFT_ALL_KERNELS=OFF",
)
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(user LANGUAGES C CXX)
find_package(weft 0.1 REQUIRED)
foreach(suffix c cpp)
  add_executable(from_${suffix} user.${suffix})
  target_link_libraries(from_${suffix} PRIVATE weft::weft)
endforeach()
"""
PROGRAM = """
#include <weft/weft.h>
#include <stdio.h>

int main(void)
{
    weft_group *group = NULL;
    float one = 1;
    const weft_buffer buffer = {&one, 1, WEFT_FLOAT32, NULL};

    if (weft_group_create(NULL, &group) || weft_all_reduce(group, buffer, buffer, WEFT_SUM, NULL))
        return 1;
    printf("%g\\n", one);
    weft_group_destroy(group);
    return 0;
}
"""


def run(*command, cwd, **variables):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | variables
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        text=True,
        capture_output=True,
        timeout=DEADLINE,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    build = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build, folder, cwd=ROOT)
    (path,) = folder.glob("weft-*.tar.gz")
    return path


def unpack(archive, folder):
    with tarfile.open(archive) as file:
        file.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    return folder / archive.name.removesuffix(".tar.gz")


def check_c_and_cpp(prefix, weft, folder):
    """Builds one program in both languages, with CMake and with pkg-config."""
    (folder / "CMakeLists.txt").write_text(PROJECT)
    (library,) = (path.parent for path in prefix.glob("lib*/**/libweft.so.0"))
    flags = run(
        "pkg-config",
        "--cflags",
        "--libs",
        "weft",
        cwd=folder,
        PKG_CONFIG_PATH=f"{library}/pkgconfig",
    ).split()
    for compiler, suffix, standard in (("cc", "c", "c11"), ("c++", "cpp", "c++11")):
        (folder / f"user.{suffix}").write_text(PROGRAM)
        options = (
            f"-std={standard}",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Werror",
            f"-Wl,-rpath,{library}",
        )
        run(compiler, *options, f"user.{suffix}", *flags, "-o", f"plain_{suffix}", cwd=folder)
    run("cmake", "-B", "user", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder)
    run("cmake", "--build", "user", cwd=folder)
    for program in ("./plain_c", "./plain_cpp", "user/from_c", "user/from_cpp"):
        assert run(weft, "run", "-n", 2, program, cwd=folder).split() == ["2", "2"]


def check_training(python, weft, folder):
    script, _ = (
        shutil.copy(ROOT / f"examples/{name}.py", folder) for name in ("train", "train_check")
    )
    save_small_models(folder)
    options = "--model", "llama", "--text", script, "--length", 32, "--steps", 1, "--check"
    assert "Check passed" in run(weft, "run", "-n", 2, python, script, *options, cwd=folder)


@pytest.mark.parametrize(
    "source",
    ["wheel", *(pytest.param(each, marks=pytest.mark.full) for each in ("archive", "git"))],
)
def test_pip_install(source, archive, tmp_path):
    # It borrows this environment's packages, which come after its own.
    venv.create(tmp_path / "venv", symlinks=True)
    python, (packages,) = tmp_path / "venv/bin/python", tmp_path.glob("venv/lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("site-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))

    what = archive
    if source == "wheel":
        # `make install` has built this already.
        reuse = f"--config-settings=build-dir={ROOT / os.environ.get('BUILD', 'build') / 'wheel'}"
        run(sys.executable, "-m", "pip", "wheel", *QUICK[:2], reuse, "-w", tmp_path, ".", cwd=ROOT)
        (what,) = tmp_path.glob("weft-*-abi3-*.whl")
    elif source == "git":
        tree = unpack(archive, tmp_path)
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "All"]):
            run("git", *step, cwd=tree)
        what = f"git+file://{tree}"
    run(python, "-m", "pip", "install", "--ignore-installed", *QUICK, what, cwd=tmp_path)

    weft = python.with_name("weft")
    assert run(python, "-c", "import weft; print(weft.__path__[0])", cwd=tmp_path).strip() == str(
        packages / "weft"
    )
    check_c_and_cpp(packages / "weft", weft, tmp_path)
    if FULL:  # train_test.py trains with the same wheel
        check_training(python, weft, tmp_path)


@pytest.mark.full
def test_cmake_install_without_the_optional_parts(archive, tmp_path):
    """By clang, where there is one."""
    tree, prefix = unpack(archive, tmp_path), tmp_path / "prefix"
    options = "-DCMAKE_BUILD_TYPE=Debug", "-DWEFT_WERROR=ON", "-DWEFT_UCX=OFF"
    run("cmake", "-B", "build", "-G", "Ninja", *options, cwd=tree, CC=shutil.which("clang") or "cc")
    run("cmake", "--build", "build", cwd=tree)
    run("cmake", "--install", "build", "--prefix", tmp_path / "first", cwd=tree)
    shutil.rmtree(tree)
    (tmp_path / "first").rename(prefix)
    check_c_and_cpp(prefix, prefix / "bin/weft", tmp_path)
