"""Seeded damage for any file: a reader must give a result, or one line that names the file."""

import json
import logging
import random
from unittest import mock

ODD_VALUES = [None, True, -1, 0, 0.5, 1e308, 10**30, float("nan"), "", "a\nb", "\ud800", [], {}]
ODD_VALUES += [[[]], [None], {"": None}, "x" * 5000]
ODD_BYTES = [*(bytes([byte]) for byte in b"\0\xff\n\r\t \"'\\[]{}:,#=&*!~-9"), b"null", b"~nobody/"]


def damaged_bytes(content, generator):
    start = generator.randrange(len(content))
    end = min(start + generator.choice([0, 1, 1, 8, 200]), len(content))
    middle = generator.choice([b"", content[start:end] * 2, *generator.sample(ODD_BYTES, 4)])
    return content[:start] + middle + (content[end:] if generator.random() < 0.9 else b"")


def damaged_documents(value):
    """Each way to drop one value, or to put an odd one in its place. Long lists give two."""
    yield from ODD_VALUES
    if isinstance(value, dict):
        for key, item in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: damaged} for damaged in damaged_documents(item))
    if isinstance(value, list):
        for index, item in enumerate(value[:2]):
            before, after = value[:index], value[index + 1 :]
            yield before + after
            yield from ([*before, damaged, *after] for damaged in damaged_documents(item))


def mutations(content, count):
    generator = random.Random(0)
    yield from (damaged_bytes(content, generator) for _ in range(count))
    try:
        documents = list(damaged_documents(json.loads(content)))
    except ValueError:
        return
    for document in generator.sample(documents, min(3 * count, len(documents))):
        yield json.dumps(document).encode()


# A library may log the lone surrogate, which pytest-xdist cannot pass between its processes.
@mock.patch.object(logging.Logger, "isEnabledFor", mock.Mock(return_value=False))
def assert_survives_damage(read, path, *, count=150, named=None):
    """`path` holds a good file, which is overwritten. An error must name it, or else `named`."""
    read(path)
    refused = 0
    for content in mutations(path.read_bytes(), count):
        path.write_bytes(content)
        try:
            read(path)
        except Exception as error:
            lines = str(error).splitlines()
            clear = len(lines) == 1 and len(lines[0]) < 1000 and str(named or path) in lines[0]
            if not (clear and isinstance(error, ValueError | OSError)):
                raise AssertionError(f"no clear error for {content[:2000]!r}") from error
            refused += 1
    assert refused
