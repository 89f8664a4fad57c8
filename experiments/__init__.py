"""Benchmarks and reproductions. Run each as `python -m experiments.NAME`; results go to results/NAME.json."""

import os

# One thread each, so that timings compare like with like and two can run side by side.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[variable] = "1"
