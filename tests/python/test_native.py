"""The ctypes layer against the C header."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from thrud._core import native
from thrud._core.native import library, structs

HEADER = Path(__file__).parents[2] / "include/thrud/thrud.h"
SOURCE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
C_TYPES = {
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
}


def ctype_of(declaration):
    return (
        ctypes.c_void_p
        if "*" in declaration
        else C_TYPES.get(declaration.split()[0], ctypes.c_int32)
    )


def header_structs():
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", SOURCE, flags=re.DOTALL):
        mirror = getattr(structs, name.removeprefix("thrud_").title().replace("_", ""))
        yield name, mirror, [field.strip() for field in body.split(";")[:-1]]


def test_structs_have_the_headers_fields():
    found = list(header_structs())
    assert len(found) == 10
    for _, mirror, fields in found:
        assert mirror._fields_ == [(field.split()[-1], ctype_of(field)) for field in fields]
        assert structs.Record(mirror).fill.__self__.size == ctypes.sizeof(mirror)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_offsets_and_constants_are_the_compilers():
    facts = [
        f"THRUD_{name} == {getattr(native, name)}"
        for name in dir(native)
        if name.startswith(("DEVICE_", "DTYPE_"))
    ]
    for name, mirror, _ in header_structs():
        facts.append(f"sizeof({name}) == {ctypes.sizeof(mirror)}")
        for field, _ in mirror._fields_:
            facts.append(f"offsetof({name}, {field}) == {getattr(mirror, field).offset}")
    program = "#include <stddef.h>\n" + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts)
    command = ["cc", "-fsyntax-only", "-include", HEADER, "-xc", "-"]
    result = subprocess.run(command, input=program, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_functions_have_the_headers_arguments():
    declared = {
        name: [ctype_of(argument) for argument in arguments.split(",") if argument != "void"]
        for name, arguments in re.findall(r"THRUD_API [\w *]+ (thrud_\w+)\((.*?)\);", SOURCE, re.S)
    }
    assert {name: getattr(library(), name).argtypes for name in declared} == declared
