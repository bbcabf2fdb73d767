"""The ctypes layer against the C header."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import thrud
from thrud._core import native
from thrud._core.arguments import Arguments
from thrud._core.native import library, structs
from thrud._core.native.library import FUNCTIONS

HEADER = Path(__file__).parents[2] / "include/thrud/thrud.h"
SOURCE = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
CONSTANTS = {name: int(value) for name, value in re.findall(r"THRUD_(\w+) = (\d+)", SOURCE)}


def kind_of(declaration):
    kinds = {"uint32_t": "u32", "int64_t": "i64", "float": "f32", "thrud_activation": "i64"}
    return "ptr" if "*" in declaration else kinds.get(declaration.split()[0], "i32")


def header_structs():
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", SOURCE, flags=re.DOTALL):
        made = getattr(structs, name.removeprefix("thrud_").title().replace("_", ""))()
        yield name, made, [field.strip() for field in body.split(";")[:-1]]


def test_structs_have_the_headers_fields():
    found = list(header_structs())
    assert len(found) == SOURCE.count("uint32_t struct_size")
    for _, made, fields in found:
        assert made._fields_ == [(f.split()[-1], structs.TYPES[kind_of(f)]) for f in fields]
        assert made.struct_size == ctypes.sizeof(made)


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError, match="softcaps"):
        structs.AttentionArgs(softcaps=1)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_offsets_are_the_compilers():
    facts = []
    for name, made, _ in header_structs():
        facts.append(f"sizeof({name}) == {made.struct_size}")
        for field, _ in made._fields_:
            facts.append(f"offsetof({name}, {field}) == {getattr(type(made), field).offset}")
    program = "#include <stddef.h>\n" + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts)
    command = ["cc", "-fsyntax-only", "-include", HEADER, "-xc", "-"]
    result = subprocess.run(command, input=program, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def ids(prefix):
    named = (name for name in CONSTANTS if name.startswith(prefix))
    return {name.removeprefix(prefix).lower(): CONSTANTS[name] for name in named}


def test_constants_are_the_headers():
    numbers = {name: value for name, value in vars(native).items() if isinstance(value, int)}
    assert len(numbers) >= 6
    assert numbers.items() <= CONSTANTS.items()
    assert ids("WEIGHT_") == native.WEIGHT_FORMATS
    assert ids("FORMAT_") == {name: index for index, name in enumerate(thrud.formats())}


def test_each_status_raises_its_documented_error():
    errors = {
        "INVALID_ARGUMENT": ValueError,
        "UNSUPPORTED": thrud.UnsupportedError,
        "WORKSPACE_TOO_SMALL": ValueError,
        "DEVICE_ERROR": RuntimeError,
        "INTERNAL_ERROR": RuntimeError,
    }
    statuses = re.search(r"thrud_status;\s*enum \{(.*?)\}", SOURCE, re.S)[1]
    assert re.findall(r"THRUD_(\w+)", statuses) == ["OK", *errors]
    on_status = library().thrud_attention.restype
    on_status(CONSTANTS["OK"])
    for name, error in errors.items():
        with pytest.raises(error) as raised:
            on_status(CONSTANTS[name])
        assert raised.type is error


def test_functions_have_the_headers_results_and_arguments():
    results = {"thrud_status": "status", "const char*": "str"}
    declared = {}
    for result, name, arguments in re.findall(
        r"THRUD_API ([\w *]+) (thrud_\w+)\((.*?)\);", SOURCE, re.S
    ):
        kinds = [kind_of(argument) for argument in arguments.split(",") if argument != "void"]
        declared[name] = " ".join([results.get(result, kind_of(result)), *kinds])
    assert declared == FUNCTIONS


def test_a_packer_must_name_every_field_in_order():
    fields = "struct_size split weight out out_stride"
    blank = structs.ChainArgs(split=1, weight=2, out=3, out_stride=4)
    assert structs.packer(blank, fields).pack(blank.struct_size, 1, 2, 3, 4) == bytes(blank)
    with pytest.raises(TypeError, match="in order"):
        structs.packer(blank, fields.replace("weight out", "out weight"))


def test_a_tensor_is_described_at_the_address_given():
    call, rows = Arguments(torch.device("cpu")), torch.zeros(2, 3, 128)[..., 64:]
    expected = structs.Tensor(
        dtype=native.DTYPE_FP32, data=rows.data_ptr(), tokens=2, heads=3, dim=64
    )
    expected.token_stride, expected.head_stride = 384, 128
    address = call.rows("q", rows)
    assert address % 8 == 0
    assert ctypes.string_at(address, ctypes.sizeof(expected)) == bytes(expected)
