"""Decoding the images and videos that other tools store."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from irlkit.data.frames import Frames
from irlkit.data.limits import check_value_size
from irlkit.errors import IrlkitError, missing_extra


def decode_images(encoded: Iterable[bytes]) -> Frames:
    def decode(data: bytes) -> np.ndarray:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as image:
            check_value_size(image.size)
            return np.asarray(image)

    return Frames.collect(map(decode, encoded))


def video_frames(path: Path, times: np.ndarray, fps: float) -> Iterator[np.ndarray]:
    """The frame at each of the rising `times`, in seconds."""
    try:
        import av
    except ImportError:
        raise missing_extra("Reading video", "video") from None
    wanted = iter(times.tolist())
    time = next(wanted, None)
    # The format is fixed, since others (playlists) can name further files and addresses.
    with av.open(str(path), format="mp4") as container:
        container.seek(int(max(times[0] - 1 / fps, 0) * av.time_base))
        for frame in container.decode(video=0):
            while time is not None and abs(frame.time - time) <= 0.5 / fps:
                yield frame.to_ndarray(format="rgb24")
                time = next(wanted, None)
            if time is None:
                return
    raise IrlkitError(f"{path} has no frame at {time:.3f} seconds.")
