"""weft's own declarations of CUDA's driver and of NCCL agree with the real headers."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from ranks import ROOT

OWN = ["src/device/cuda/api.h", "src/ccl/nccl/api.h", "tests/gpu/mock/api.h"]
MEMBERS = {
    "ncclConfig_t": ["size", "magic", "version", "blocking"],
    "CUstreamBatchMemOpParams": [
        f"{op}.{member}"
        for op in ("waitValue", "writeValue")
        for member in ("operation", "address", "value", "value64", "flags")
    ],
}


@pytest.fixture(scope="module")
def real():
    """The compiler's options that put the real headers first."""
    roots = [os.environ.get("NCCL_HOME"), os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/usr"]
    folders = [Path(root, "include") for root in roots if root]
    if not all(any((each / name).exists() for each in folders) for name in ("cuda.h", "nccl.h")):
        pytest.skip("the headers of CUDA and NCCL are missing")
    return [*(f"-isystem{each}" for each in folders[:-1]), "-includecuda.h", "-includenccl.h"]


def facts(headers):
    """A program that prints every constant, size, offset and symbol that `headers` declare."""
    constants = re.findall(r"^    (\w+) = \d+,|^#define (CU\w+) ", headers, re.MULTILINE)
    types = re.findall(r"^(?:typedef .*?|} )(\w+);$", headers, re.MULTILINE)
    functions = re.findall(r"^(?:\w+ |const char \*)((?:cu|nccl)\w+)\(", headers, re.MULTILINE)
    numbers = [
        *map("".join, constants),
        *(f"sizeof({name})" for name in types if name != "ncclConfig_t"),
        *(f"offsetof({name}, {member})" for name in MEMBERS for member in MEMBERS[name]),
        "NCCL_VERSION(2, 28, 3)",
    ]
    assert len(constants) > 45 and len(types) > 18 and len(functions) > 55
    lines = [f'printf("{each} %lld\\n", (long long)({each}));' for each in numbers]
    lines += [f"puts(SYMBOL({name}));" for name in functions]
    return f"""{headers}
        #include <stdio.h>
        #define TEXT(name) #name
        #define SYMBOL(name) TEXT(name)
        #ifndef NCCL_CONFIG_INITIALIZER
        #define NCCL_CONFIG_INITIALIZER WEFT_NCCL_CONFIG(0)
        #endif
        int main(void) {{
            const ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
            printf("%u\\n", config.magic);
            {" ".join(lines)}
        }}"""


def output_of(source, folder, options=()):
    """After the real headers, a prototype that differs from theirs does not compile."""
    command = ["cc", *options, f"-I{ROOT}/src", "-xc", "-", "-o", folder / "facts"]
    subprocess.run(command, input=source, text=True, check=True)
    return subprocess.check_output(folder / "facts", text=True).splitlines()


def own_headers():
    return "".join((ROOT / path).read_text() for path in OWN)


def test_the_declarations_are_those_of_the_real_headers(real, tmp_path):
    source = facts(own_headers())
    assert output_of(source, tmp_path) == output_of(source, tmp_path, real)


def test_a_wrong_declaration_is_seen(real, tmp_path):
    source = facts(own_headers().replace("ncclAvg = 4", "ncclAvg = 3"))
    assert set(output_of(source, tmp_path)) - set(output_of(source, tmp_path, real)) == {
        "ncclAvg 3"
    }
    with pytest.raises(subprocess.CalledProcessError):
        output_of(source.replace("cuInit(unsigned", "cuInit(long"), tmp_path, real)
