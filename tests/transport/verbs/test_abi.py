"""Our structs and constants are those of libibverbs' header, as each architecture's compiler lays it out.

Both are LP64 and align a number to its size, so the offsets that ctypes gives here hold on either.
"""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.needs import unavailable
from topodiag.transport.verbs import abi

IN_UNIONS = {"remote_addr": "wr.rdma.remote_addr", "rkey": "wr.rdma.rkey"}
THE_LIBRARY_ALLOCATES = (abi.ibv_context, abi.ibv_context_ops, abi.ibv_mr, abi.ibv_qp)


def claims():
    for name, value in vars(abi).items():
        if name.startswith("IBV_"):
            yield f"{name} == {value}"
        elif name.startswith("ibv_"):
            if value not in THE_LIBRARY_ALLOCATES:
                yield f"sizeof(struct {name}) <= {ctypes.sizeof(value)}"
            for field, kind in value._fields_:
                member = IN_UNIONS.get(field, field) if value is abi.ibv_send_wr else field
                if not field.startswith("_"):
                    yield f"offsetof(struct {name}, {member}) == {getattr(value, field).offset}"
                if not field.startswith("_") and kind not in THE_LIBRARY_ALLOCATES:
                    yield f"sizeof(((struct {name} *)0)->{member}) == {ctypes.sizeof(kind)}"


def refuted(architecture, conditions):
    compiler = f"{architecture}-linux-gnu-gcc"
    if not shutil.which(compiler) or not Path("/usr/include/infiniband/verbs.h").exists():
        unavailable(f"needs {compiler} and libibverbs' headers")
    source = ["#include <infiniband/verbs.h>", *(f'_Static_assert({each}, "");' for each in conditions)]
    line = [compiler, "-fsyntax-only", "-idirafter", "/usr/include", "-xc", "-"]
    done = subprocess.run(line, input="\n".join(source), capture_output=True, text=True)
    lines = [int(text.split(":")[1]) for text in done.stderr.splitlines() if "assertion failed" in text]
    assert lines or not done.returncode, done.stderr
    return [source[number - 1] for number in lines]


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_every_field_and_constant_matches_the_header(architecture):
    wrong = "offsetof(struct ibv_wc, status) == 4"
    assert refuted(architecture, [*claims(), wrong]) == [f'_Static_assert({wrong}, "");']


def test_the_library_exports_every_function():
    if not Path("/usr/include/infiniband/verbs.h").exists():
        unavailable("libibverbs is not installed")
    assert abi.load().ibv_wc_status_str(abi.IBV_WC_RETRY_EXC_ERR) == b"transport retry counter exceeded"
