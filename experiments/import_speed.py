"""Importing ten million rows, to a file on disk, beside reading them with pandas."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

import irlkit
from experiments.common import peak_gigabytes, report, timed

ROWS = 10_000_000

if __name__ == "__main__":
    rng, rows = np.random.default_rng(0), np.arange(ROWS)
    columns = {
        "episode": rows // 500,
        **{f"obs_{i}": rng.standard_normal(ROWS, np.float32) for i in range(4)},
    }
    columns |= {
        "action": rng.integers(3, size=ROWS),
        "reward": rng.random(ROWS, np.float32),
        "done": 1 * (rows % 500 == 499),
    }
    with TemporaryDirectory() as folder:
        csv.write_csv(pa.table(columns), path := Path(folder, "log.csv"))
        del columns
        times = {}
        for name, work in {
            "pandas": lambda: len(pd.read_csv(path)),
            "irlkit": lambda: irlkit.import_demos(path, out=Path(folder, "demos.h5")).steps,
        }.items():
            start = time.perf_counter()
            times[f"{name}_cpu_s"], count = timed(work)
            times[f"{name}_wall_s"] = time.perf_counter() - start
            assert count == ROWS
    ratios = {
        f"{kind}_ratio": times[f"irlkit_{kind}_s"] / times[f"pandas_{kind}_s"] for kind in ("cpu", "wall")
    }
    report("import_speed", {"csv": times | ratios | {"peak_gigabytes": peak_gigabytes()}})
