"""What importing cameras costs in size and time, and whether LeRobot reads irlkit's export."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

import irlkit
from experiments.common import best_time, peak_gigabytes, report, run_peer, timed
from irlkit.data.frames import Frames

CAMERA = "observation.images.cam_high"


def video(folder: Path, data: Path) -> dict:
    """Three episodes of YifanTian07/G1-policy-train: LeRobot 2.1, with 480 × 640 AV1 video."""
    source, out = data / "lerobot_g1", folder / "g1.h5"
    seconds, _ = timed(lambda: irlkit.import_demos(source, out=out))
    frames = irlkit.load_demos(out).columns[f"observations/{CAMERA}"]
    with av.open(str(min(source.rglob("*.mp4")))) as container:
        stream = container.streams.video[0]
        decoded = (frame.to_ndarray(format="rgb24") for frame in container.decode(stream))
        true = np.array([frame for frame, _ in zip(decoded, range(64), strict=False)])
        rows = np.random.default_rng(0).permutation(len(true))

        def seek_each() -> None:
            for row in rows.tolist():
                time = int(row / stream.average_rate / stream.time_base)
                container.seek(time, stream=stream)
                next(f for f in container.decode(stream) if f.pts >= time).to_ndarray(format="rgb24")

        readers = {"irlkit": lambda: frames[rows], "source video": seek_each}
        deflated = Frames.collect(true)
        readers["lossless frames"] = lambda: deflated[rows]
        rates = {name: len(rows) / best_time(read, 3) for name, read in readers.items()}
    source_bytes = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    return {
        "source_megabytes": source_bytes / 1e6,
        "megabytes": out.stat().st_size / 1e6,
        "ratio": out.stat().st_size / source_bytes,
        "import_s": seconds,
        "psnr_db": 10 * np.log10(255**2 / np.mean((frames[: len(true)] - true.astype(np.float32)) ** 2)),
        "random_frames_a_second": rates,
    }


def zarr(folder: Path, data: Path) -> dict:
    """Diffusion Policy's PushT store, whose frames are float32."""
    source, out = data / "pusht.zarr.zip", folder / "pusht.h5"
    seconds, demos = timed(lambda: irlkit.import_demos(source, out=out))
    peak, frames = peak_gigabytes(), irlkit.load_demos(out).columns["observations/img"]
    rows = np.random.default_rng(0).integers(len(frames), size=1024)
    return {
        "gigabytes_unpacked": 4 * np.prod(frames.shape) / 1e9,
        "steps": demos.steps,
        "import_s": seconds,
        "peak_gigabytes": peak,
        "megabytes": out.stat().st_size / 1e6,
        "random_frames_a_second": len(rows) / best_time(lambda: frames[rows], 3),
    }


def lerobot(folder: Path, data: Path, python: Path) -> dict:
    """Export three data sets, read them with LeRobot in its own environment, and compare every value."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder / "cache"))
    parts = ["observation.state", CAMERA, "task"]
    sets = {
        "g1": (irlkit.import_demos(data / "lerobot_g1", obs=parts, resize=[60, 80]), parts),
        "pendulum": (irlkit.record("Pendulum-v1", episodes=2), ["observation.state"]),
        "cartpole": (irlkit.record("CartPole-v1", "random", 3), ["observation.state"]),
    }
    agrees = {}
    for name, (demos, keys) in sets.items():
        irlkit.export_demos(demos, folder / name, to="lerobot", fps=30)
        peer = run_peer(python, "lerobot_read.py", folder / name, folder / "read.npz")
        steps = demos.transitions()
        actions = steps.actions[""]
        expected = dict(zip(keys, steps.observations.values(), strict=True))
        expected |= {"action": actions, "second_action": actions[1], "episode_index": steps.episode}
        with np.load(folder / "read.npz") as read:
            same = [np.array_equal(np.ravel(read[key]), np.ravel(values)) for key, values in expected.items()]
            same.append(np.allclose(read["action_mean"], actions.mean(0), atol=1e-4))
        agrees[name] = all(same) and peer["episodes"] == len(demos)
    return {"version": peer["version"], "agrees": agrees}


PARTS = {part.__name__: part for part in (video, zarr, lerobot)}

if __name__ == "__main__":
    if sys.argv[1] not in PARTS:  # A process each, so that each has its own peak memory.
        for name in ("video", "zarr"):
            subprocess.run([sys.executable, "-m", __spec__.name, name, sys.argv[1]], check=True)
    else:
        with TemporaryDirectory() as scratch:
            report("cameras", {sys.argv[1]: PARTS[sys.argv[1]](Path(scratch), *map(Path, sys.argv[2:]))})
