"""For the commands that try every format."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def without_advice_on_int4() -> Iterator[None]:
    """That advice is for a user who chose int4 to serve with."""

    def keep(record: logging.LogRecord) -> bool:
        return "int4 costs accuracy" not in record.getMessage()

    logging.getLogger("thrud").addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger("thrud").removeFilter(keep)
