"""weft's own declarations of ACL and HCCL agree with the real headers.

Those come with the torch-npu wheel. Unzip it, never install it, and name the folder in
WEFT_TEST_TORCH_NPU.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from ranks import ROOT

OWN = ["src/device/acl/api.h", "src/ccl/hccl/api.h", "tests/npu/mock/api.h"]
NAME = re.compile(r"\b(?:acl[A-Za-z]|ACL_|Hccl[A-Z]|HCCL_)\w*")
# Ours is version 1, a prefix of the real one, whose first four members are opaque there.
CONFIG_HEAD = {
    "size": "sizeof(HcclCommConfig)",
    "magic": "HCCL_COMM_CONFIG_MAGIC_WORD",
    "version": "HCCL_COMM_CONFIG_VERSION",
    "reserved": "0",
}


@pytest.fixture(scope="module")
def real():
    """The compiler's options that find the real headers."""
    if not (wheel := os.environ.get("WEFT_TEST_TORCH_NPU")):
        pytest.skip("WEFT_TEST_TORCH_NPU names no unzipped torch-npu wheel")
    folder = Path(wheel, "torch_npu/include")
    return [f"-isystem{folder}", f"-isystem{folder / 'third_party/acl/inc'}"]


def is_same(left, right):
    return f"std::is_same_v<{left}, {right}>"


def constant(name):
    yield f"value of {name}", f"(long long)own_{name} == (long long){name}"


def enum(body, name):
    yield f"size of {name}", f"sizeof(own_{name}) == sizeof({name})"
    for member in re.findall(r"(\w+)[^,]*,", f"{body},"):
        yield from constant(member)
        yield f"enum of {member}", is_same(f"decltype({member})", name)


def struct(body, name):
    is_config = name == "HcclCommConfig"
    size = "offsetof(HcclCommConfig, hcclCommName)" if is_config else f"sizeof({name})"
    yield f"size of {name}", f"sizeof(own_{name}) == {size}"
    for declaration in body.split(";")[:-1]:
        kind, member, extent = re.fullmatch(r"\s*(.+?)\b(\w+)(\[\w+\])?", declaration).groups("")
        if is_config and member in CONFIG_HEAD:
            yield f"{name}.{member}", f"config.{member} == {CONFIG_HEAD[member]}"
            continue
        offsets = f"offsetof(own_{name}, {member}) == offsetof({name}, {member})"
        yield f"offset of {name}.{member}", offsets
        yield f"type of {name}.{member}", is_same(f"decltype({name}::{member})", kind + extent)


def alias(before, name, after):
    yield f"type of {name}", is_same(name, before + after)


def function(result, name, parameters):
    if not name.startswith("mock_"):
        yield f"prototype of {name}", is_same(f"decltype({name})", result + parameters)


DECLARATIONS = {
    r"#define (\w+) .+": constant,
    r"typedef enum \{([^}]*)\} (\w+);": enum,
    r"typedef struct \{([^}]*)\} (\w+);": struct,
    r"typedef (.+?)\b(\w+)((?:\)\(.*\))?);": alias,
    r"^(\w[\w *]*?)\b(\w+)(\([^;]*\));": function,
}


def claims_of(code):
    """What must hold, as pairs of a name and a C++ expression. No declaration is left out."""
    for pattern, claims in DECLARATIONS.items():
        for match in re.finditer(pattern, code, re.MULTILINE):
            yield from claims(*match.groups())
        code = re.sub(pattern, "", code, flags=re.MULTILINE)
    assert not code.strip(), f"cannot compare {code.strip()}"


def differences(headers, real, folder):
    """In one program with the real headers, where our names have the prefix `own_`."""
    code = re.sub(r"/\*.*?\*/", "", headers, flags=re.DOTALL)
    code = re.sub(r"^#(include|ifndef|endif|define \w+$).*", "", code, flags=re.MULTILINE)
    checks = [f'if (!({holds})) puts("{name}");' for name, holds in claims_of(code)]
    source = f"""
        #include <third_party/hccl/inc/hccl/hccl.h>
        #include <cstdio>
        #include <cstring>
        #include <type_traits>
        {NAME.sub(lambda name: "own_" + name[0], code)}
        int main() {{
            HcclCommConfig real_config;
            own_HcclCommConfig config;
            HcclCommConfigInit(&real_config);
            memcpy(&config, &real_config, sizeof config);
            {" ".join(checks)}
        }}"""
    command = ["c++", "-std=c++17", *real, "-xc++", "-", "-o", folder / "differences"]
    subprocess.run(command, input=source, text=True, check=True)
    return set(subprocess.check_output(folder / "differences", text=True).splitlines())


def own_headers():
    return "".join((ROOT / path).read_text() for path in OWN)


def test_the_declarations_are_those_of_the_real_headers(real, tmp_path):
    assert differences(own_headers(), real, tmp_path) == set()


MISTAKES = [
    ("ACL_EVENT_SYNC 1U", "ACL_EVENT_SYNC 8U", ["value of ACL_EVENT_SYNC"]),
    ("((HcclResult)5)", "((HcclResult)6)", ["value of HCCL_E_NOT_SUPPORT"]),
    ("HCCL_REDUCE_MAX = 2", "HCCL_REDUCE_MAX = 3", ["value of HCCL_REDUCE_MAX"]),
    ("ACL_HBM_MEM = 1,", "ACL_EVENT_STATUS_NOT_READY = 1,", ["enum of ACL_EVENT_STATUS_NOT_READY"]),
    ("_BYTES 4108", "_BYTES 4096", ["value of HCCL_ROOT_INFO_BYTES", "size of HcclRootInfo"]),
    ("uint32_t remoteRank", "int32_t remoteRank", ["type of HcclSendRecvItem.remoteRank"]),
    (
        "uint32_t id;\n    aclrtMemLocationType type;",
        "aclrtMemLocationType type; uint32_t id;",
        ["offset of aclrtMemLocation.id", "offset of aclrtMemLocation.type"],
    ),
    (
        "uint32_t magic;\n    uint32_t version;",
        "uint32_t version; uint32_t magic;",
        ["HcclCommConfig.magic", "HcclCommConfig.version"],
    ),
    ("typedef int aclError", "typedef long aclError", ["type of aclError"]),
    ("(*aclrtCallback)(void *data)", "(*aclrtCallback)(void)", ["type of aclrtCallback"]),
    ("aclrtSetDevice(int32_t", "aclrtSetDevice(int64_t", ["prototype of aclrtSetDevice"]),
    ("uint32_t HcclGetCommC", "int HcclGetCommC", ["prototype of HcclGetCommConfigCapability"]),
]


def test_a_wrong_declaration_of_each_kind_is_seen(real, tmp_path):
    headers = own_headers()
    for right, wrong, _ in MISTAKES:
        headers = headers.replace(right, wrong)
    assert differences(headers, real, tmp_path) == {name for *_, seen in MISTAKES for name in seen}


def test_a_declaration_of_an_unknown_kind_is_not_passed_over():
    with pytest.raises(AssertionError, match="cannot compare extern int aclCount"):
        list(claims_of("extern int aclCount;"))


@pytest.mark.usefixtures("real")
def test_the_mock_operators_have_the_real_schemas():
    from mock_npu_operators import SCHEMAS  # which needs PyTorch, unlike the tests above

    folder = Path(os.environ["WEFT_TEST_TORCH_NPU"], "torch_npu/csrc/aten")
    functions = (folder / "npu_native_functions_by_codegen.yaml").read_text()
    assert {name: re.search(rf"func: {name}(\(.*)", functions)[1] for name in SCHEMAS} == SCHEMAS
