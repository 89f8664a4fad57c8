"""What the page shows of a stretch: stored frames, or else rendered ones, or else plots of its columns."""

import base64
import io
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from gymnasium.error import Error as GymnasiumError
from PIL import Image

from irlkit.comparing.answers import Stretch
from irlkit.data.dataframe import scalar_columns
from irlkit.data.demos import Demos
from irlkit.data.labels import with_action_labels
from irlkit.data.spaces import leaf_spans, leaves
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError, unknown, warn
from irlkit.evaluation.replay import Renderer
from irlkit.models.pictures import is_image

_MOST_FRAMES, _MOST_POINTS, _MOST_SIDE, _MOST_CAMERAS = 150, 1000, 480, 2
_OBS_PLOTS, _ACTION_PLOTS = 5, 2
_STEPS_A_SECOND = 20


class Clips:
    """Makes the page's clips. Rewards are never shown, since they would tell the person what to answer."""

    def __init__(self, demos: Demos, task: Task | None, columns: Sequence[str]) -> None:
        self._demos = demos
        self._cameras = [path for path, leaf in leaves(demos.observation_space).items() if is_image(leaf)]
        obs_columns, action_columns = _plottable(demos)
        self._places = obs_columns | action_columns
        for name in set(columns) - self._places.keys():
            raise unknown("column", name, self._places)
        self._columns = list(columns) or [
            *list(obs_columns)[:_OBS_PLOTS],
            *list(action_columns)[:_ACTION_PLOTS],
        ]
        self.always_plots = bool(columns)
        # A simulator's graphics belong to the thread that opened them.
        self._painter = ThreadPoolExecutor(1)
        self._renderer: Renderer | None = None
        if task and demos.has_actions and not self._cameras:
            self._painter.submit(self._open_renderer, task).result()
        self.rate = self._renderer.rate if self._renderer else _STEPS_A_SECOND

    def of(self, stretch: Stretch) -> dict[str, Any]:
        """Return the clip as JSON. It includes the observation that the last step leads to, where that is known."""
        episode, start, length = stretch
        stored = self._demos.lengths[episode] + self._demos.table["has_final_observation"][episode]
        last = min(start + length, stored - 1)
        times = _spread(start, last, _MOST_FRAMES)
        return {
            "name": self._demos.table["name"][episode],
            "frames": [_as_data(frame) for frame in self._frames(episode, times)],
            "times": (times - start).tolist(),
            "series": [self._series(name, stretch, last) for name in self._columns],
        }

    def close(self) -> None:
        if self._renderer:
            self._painter.submit(self._renderer.close).result()
        self._painter.shutdown()

    def _open_renderer(self, task: Task) -> None:
        try:
            self._renderer = Renderer(task, self._demos)
            self._renderer.frames(0, [1])
        except (IrlkitError, GymnasiumError) as error:
            warn(f"The clips are shown as plots, since they cannot be drawn. {error}")
            if self._renderer:
                self._renderer.close()
            self._renderer = None

    def _frames(self, episode: int, times: np.ndarray) -> Iterable[Image.Image]:
        if self._cameras:
            columns = [self._demos.leaves("observations")[path] for path in self._cameras[:_MOST_CAMERAS]]
            rows = self._demos.observation_offsets[episode] + times
            return (_side_by_side([_picture(column[row : row + 1][0]) for column in columns]) for row in rows)
        if self._renderer is None:
            return ()
        try:
            return self._painter.submit(self._renderer.frames, episode, times.tolist()).result()
        except IrlkitError as error:  # The replay diverged, so its frames would show another episode.
            warn(f"{error} Its clips are shown as plots.")
            return ()

    def _series(self, name: str, stretch: Stretch, last_obs: int) -> dict[str, Any]:
        demos, (group, path, position) = self._demos, self._places[name]
        if group == "observations":
            space, offsets, last = demos.observation_space, demos.observation_offsets, last_obs
        else:
            space, offsets, last = demos.action_space, demos.step_offsets, stretch.start + stretch.length - 1
        times = _spread(stretch.start, last, _MOST_POINTS)
        stored = demos.leaves(group)[path][offsets[stretch.episode] + times]
        values = scalar_columns(leaves(space)[path], {"": stored})[position]
        values = with_action_labels(demos.schema, values) if group == "actions" else values
        return {"name": name, "times": (times - stretch.start).tolist(), "values": values.tolist()}


def _plottable(demos: Demos) -> list[dict[str, tuple[str, str, int]]]:
    """For the observation and the action: each column that is no pixel, with its group, its leaf and its place."""
    schema, found = demos.schema, []
    for group, space, names in (
        ("observations", schema.observation_space, schema.observation_columns),
        ("actions", schema.action_space, schema.action_columns),
    ):
        places: dict[str, tuple[str, str, int]] = {}
        for (path, span), leaf in zip(leaf_spans(space).items(), leaves(space).values(), strict=True):
            if not is_image(leaf):
                places |= {name: (group, path, i) for i, name in enumerate(names[span])}
        found.append(places)
    return found


def _spread(first: int, last: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(first, last, min(last - first + 1, most)).round().astype(int))


def _picture(array: np.ndarray) -> Image.Image:
    """Of a stack of frames, the newest is shown. Floats are taken to run to 1, unless they go past it."""
    array = array[-1] if array.ndim == 4 else np.atleast_3d(array)
    if array.shape[0] <= array.shape[-1]:
        array = np.moveaxis(array, 0, -1)
    if array.dtype != np.uint8:
        array = (array * (255 if array.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(array if array.shape[-1] == 3 else array[..., -1]).convert("RGB")
    picture.thumbnail((_MOST_SIDE, _MOST_SIDE))
    return picture


def _side_by_side(pictures: list[Image.Image]) -> Image.Image:
    joined = Image.new("RGB", (sum(each.width for each in pictures), max(each.height for each in pictures)))
    left = 0
    for picture in pictures:
        joined.paste(picture, (left, 0))
        left += picture.width
    return joined


def _as_data(picture: Image.Image) -> str:
    with io.BytesIO() as file:
        picture.convert("RGB").save(file, "JPEG", quality=90, subsampling=0)
        return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
