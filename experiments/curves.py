"""Draws docs/images/learning.png from the stored results."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter

from experiments.common import IMAGES

HERE = Path(__file__).parent
CARTPOLE, PENDULUM = ("ppo", "a2c", "reinforce", "dqn"), ("sac", "td3", "ddpg")
VARIANTS = ("all four", "no double", "no dueling", "no prioritised", "no n_step", "none")
PANELS = {
    "CartPole-v1": ("solvers", {name: name for name in CARTPOLE}),
    "Pendulum-v1": ("solvers", {name: name for name in PENDULUM}),
    "DQN's options on CartPole-v1": ("dqn_ablation", {name: name for name in VARIANTS}),
    "MountainCar-v0": ("dqfd", {name: f"MountainCar-v0, {name}" for name in ("dqfd", "dqn")}),
    "LunarLander-v3": ("dqfd", {name: f"LunarLander-v3, {name}" for name in ("dqfd", "dqn")}),
    "DAgger on HalfCheetah-v5": ("dagger", {"dagger": "HalfCheetah-v5"}),
    "Fine-tuning a LunarLander clone": ("fine_tuning", {"ppo": "defaults, 100 episodes"}),
}


def main() -> None:
    plt.style.use("tableau-colorblind10")
    figure, grid = plt.subplots(2, 4, figsize=(14, 6.4), layout="constrained")
    for axes, (title, (file, lines)) in zip(grid.flat, PANELS.items(), strict=False):
        results = json.loads((HERE / "results" / f"{file}.json").read_text())
        for label, key in lines.items():
            curves = [np.array(curve) for curve in results[key]["curves"]]
            steps = max(curves, key=len)[:, 0]
            seeds = pd.DataFrame([np.interp(steps, *curve.T) for curve in curves])
            (line,) = axes.plot(steps, seeds.mean(), label=label)
            if len(lines) <= 4:
                axes.fill_between(
                    steps, seeds.min(), seeds.max(), color=line.get_color(), alpha=0.15, linewidth=0
                )
        axes.set_ylim(bottom=-100 if len(lines) > 4 else None)  # Room for the legend.
        axes.set(title=title, xlabel="environment steps", ylabel="return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(frameon=False, fontsize="small", ncols=1 if len(lines) <= 4 else 2)
    grid[-1, -1].remove()
    figure.savefig(IMAGES / "learning.png", dpi=80)


if __name__ == "__main__":
    main()
