"""A table of n-grams with random values."""

import functools
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..._core.formats import BFLOAT16, NDArray
from ..._core.sizes import ceil_div
from ...llm._workbench import MappedRows, TablePart

_FILES, _MOST_DRAWN_ROWS = 16, 100_003


def random_table(rows: int, width: int) -> Callable[[NDArray], NDArray]:
    """Returns a function that reads rows from temporary files, which are written when it is first called.

    The files are links to one, so that a table of 41 GB takes 2.6 on the disk. Each is still mapped by itself, so a
    lookup has as many page faults as in a real table that is in the page cache.
    """
    lock = threading.Lock()

    @functools.cache
    def mapped() -> MappedRows:
        each = ceil_div(rows, _FILES)
        drawn = np.random.default_rng(0).standard_normal((min(each, _MOST_DRAWN_ROWS), width)).astype(BFLOAT16)
        with tempfile.TemporaryDirectory() as folder:  # A map outlasts its file's name.
            first, *others = paths = [Path(folder, str(number)) for number in range(_FILES)]
            with first.open("wb") as file:
                file.writelines([drawn.tobytes()] * ceil_div(each, len(drawn)))
            for path in others:
                os.link(first, path)
            return MappedRows([TablePart(path, 0, each) for path in paths], BFLOAT16, width)

    def read(numbers: NDArray) -> NDArray:
        with lock:
            table = mapped()
        return table(numbers)

    return read
