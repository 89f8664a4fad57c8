"""econirl's NFXP and CCP estimators on a CSV of buses. Needs econirl==0.1.1, in an environment of its own."""

import json
import sys
import time

import numpy as np
import pandas as pd
from econirl import CCP, NFXP, RewardSpec

table, discount = pd.read_csv(sys.argv[1]), float(sys.argv[2])
table["replaces"] = 1 * (table["action"] == "replace")
features = np.zeros((90, 2, 2))
features[:, 1, 0], features[:, 0, 1] = -1, -0.001 * np.arange(90)
results = {}
for estimator in (NFXP, CCP):
    seconds = []
    for _ in range(2):  # The first fit also compiles.
        start = time.process_time()
        model = estimator(n_states=90, discount=discount, utility=RewardSpec(features, ["RC", "theta"]))
        model.fit(table, state="state", action="replaces", id="episode")
        seconds.append(time.process_time() - start)
    weights = [float(model.params_[name]) for name in ("RC", "theta")]
    results[f"econirl {estimator.__name__}"] = {"first": seconds[0], "again": seconds[1], "weights": weights}
print(json.dumps(results))
