"""Cloning's samples a second beside imitation's, on the same data, network and batch size."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import cyclopts
import numpy as np

import irlkit
from experiments.common import best_time, report, run_peer


def main(peer_python: Path) -> None:
    for env in ("Pendulum-v1", "CartPole-v1"):
        demos = irlkit.record(env, "builtin", 10)
        steps = demos.transitions()
        for batch_size, updates in ((32, 3000), (256, 600)):
            with TemporaryDirectory() as folder:
                np.savez(
                    data := Path(folder, "data.npz"),
                    observations=steps.observations[""],
                    actions=steps.actions[""],
                )
                theirs = run_peer(peer_python, "imitation_bc.py", data, batch_size, updates)[
                    "samples_per_second"
                ]
            # Ours is the whole of `fit`; theirs is the training loop alone.
            options = {"hidden": (32, 32), "activation": "tanh", "batch_size": batch_size, "holdout": 0}
            seconds = best_time(partial(irlkit.fit, "bc", demos, max_updates=updates, **options), repeats=2)
            ours = updates * batch_size / seconds
            report(
                "cloning_speed",
                {f"{env}, batch {batch_size}": {"irlkit": ours, "imitation": theirs, "ratio": ours / theirs}},
            )


if __name__ == "__main__":
    cyclopts.run(main)
