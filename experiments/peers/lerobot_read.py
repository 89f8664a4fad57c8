"""Read a data set with LeRobot itself, and save what it gives. Arguments: the folder, and an npz file to write.

In a new environment, install lerobot==0.4.4.
"""

import json
import sys

import numpy as np
import torch

try:
    import torchvision  # noqa: F401
except RuntimeError:  # Beside another build of torch, it lacks two operators that reading does not use.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

import lerobot
from lerobot.datasets.lerobot_dataset import LeRobotDataset

data = LeRobotDataset("local/data", root=sys.argv[1])
rows = [data[index] for index in range(len(data))]
arrays = {key: np.array([np.asarray(row[key]) for row in rows]) for key in rows[0]}
for key in data.meta.camera_keys:
    arrays[key] = np.rint(255 * arrays[key]).astype(np.uint8).transpose(0, 2, 3, 1)
chunked = LeRobotDataset("local/data", root=sys.argv[1], delta_timestamps={"action": [0, 1 / data.fps]})
np.savez(
    sys.argv[2],
    **arrays,
    second_action=chunked[0]["action"][1],
    action_mean=data.meta.stats["action"]["mean"],
)
print(json.dumps({"version": lerobot.__version__, "episodes": data.num_episodes}))
