"""Importing ten million rows, to a file on disk, beside reading them with pandas. Best of three."""

import os
import time
from collections import defaultdict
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
        works = {
            "pandas": lambda: len(pd.read_csv(path)),
            "irlkit": lambda: irlkit.import_demos(path, out=Path(folder, "demos.h5"), force=True).steps,
        }
        pa.set_cpu_count(os.cpu_count())  # Both readers get every core, as they do for users.
        times = defaultdict(lambda: np.inf)
        for name, work in list(works.items()) * 3:
            start = time.perf_counter()
            cpu, count = timed(work)
            for kind, seconds in (("wall", time.perf_counter() - start), ("cpu", cpu)):
                times[f"{name}_{kind}_s"] = min(times[f"{name}_{kind}_s"], seconds)
            assert count == ROWS
    ratios = {
        f"{kind}_ratio": times[f"irlkit_{kind}_s"] / times[f"pandas_{kind}_s"] for kind in ("cpu", "wall")
    }
    report("import_speed", {"csv": times | ratios | {"peak_gigabytes": peak_gigabytes()}})
