"""What demonstrations hold, and what in them will hurt learning."""

import hashlib
import html
import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Space

from irlkit.data.columns import Episodes
from irlkit.data.frames import Frames
from irlkit.data.labels import with_action_labels
from irlkit.data.schema import numbered
from irlkit.data.spaces import leaf_spans, leaves, shape_of, unflatten
from irlkit.data.text import content_bytes
from irlkit.data.transitions import Transitions
from irlkit.errors import listing, spell_options

_DOMINANT_SHARE = 0.9
_FEWEST_RETURNS, _WIDE_SHARE = 8, 1 / 3
_STEPS_COMPARED = 30_000
_WIDEST_LISTED = 512  # Wider leaves, such as images, are not described number by number.


def review(demos: Episodes) -> dict[str, Any]:
    """Describe the demonstrations in plain JSON."""
    table, returns = demos.table, demos.returns[demos.table["has_rewards"]]
    schema = demos.schema
    ranges, _ = _describe(demos, "observations", demos.observation_space, schema.observation_names, "obs")
    action_ranges, balance = _describe(demos, "actions", demos.action_space, schema.action_names, "action")
    facts = {
        "episodes": len(demos),
        "steps": demos.steps,
        "env": demos.env,
        "mean_return": demos.mean_return,
        "success_rate": demos.success_rate,
        "observation_space": str(demos.observation_space),
        "action_space": str(demos.action_space) if demos.has_actions else None,
        "experts": sorted(set(table["expert"]) - {""}),
        "lengths": _spread(demos.lengths),
        "returns": _spread(returns),
        "endings": {
            "terminated": int(table["terminated"].sum()),
            "truncated": int((table["truncated"] & ~table["terminated"]).sum()),
            "unknown": int((~table["terminated"] & ~table["truncated"]).sum()),
        },
        "partial_episodes": int(table["partial"].sum()),
        "final_observations": int(table["has_final_observation"].sum()),
        "action_balance": balance,
        "ranges": ranges | action_ranges,
    }
    return facts | {"warnings": _warnings(demos, facts)}


def duplicates(demos: Episodes) -> np.ndarray:
    """Find the episodes that repeat an earlier one's observations and actions exactly."""
    digests: set[bytes] = set()
    repeated = np.zeros(len(demos), bool)
    for index in range(len(demos)):
        digest = hashlib.blake2b(digest_size=16)
        for group, offsets in (("observations", demos.observation_offsets), ("actions", demos.step_offsets)):
            rows = slice(offsets[index], offsets[index + 1])
            for column in demos.leaves(group).values():
                for block in (
                    column.select(rows).deflated()
                    if isinstance(column, Frames)
                    else [content_bytes(column[rows])]
                ):
                    digest.update(block)
        repeated[index] = digest.digest() in digests
        digests.add(digest.digest())
    return repeated


def as_html(demos: Episodes) -> str:
    facts = review(demos)
    notes = "".join(f"<li>{html.escape(spell_options(warning))}</li>" for warning in facts.pop("warnings"))
    rows = "".join(
        f"<tr><th style='text-align:left'>{name.replace('_', ' ')}</th>"
        f"<td style='text-align:left'>{html.escape(textwrap.shorten(as_text(value), 600))}</td></tr>"
        for name, value in facts.items()
        if value not in (None, [], {})
    )
    return f"<table><caption>Demos</caption>{rows}</table><ul>{notes}</ul>"


def as_text(value: object) -> str:
    """Write a number, or a list or mapping of them, for people to read. What is unknown is blank."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {as_text(item)}" for key, item in value.items() if item not in (None, []))
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value))
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{round(value, 12) + 0:.4g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _spread(values: np.ndarray) -> dict[str, float] | None:
    return (
        {"min": values.min().item(), "mean": values.mean().item(), "max": values.max().item()}
        if len(values)
        else None
    )


def _describe(
    demos: Episodes, group: str, space: Space, names: tuple[str, ...] | None, prefix: str
) -> tuple[dict[str, list[Any]], dict[str, dict[str, float]]]:
    """Find each column's least and greatest value and, where it is discrete, the share of each value."""
    ranges, balance, spans = {}, {}, leaf_spans(space)
    for path, leaf in leaves(space).items():
        size, column = math.prod(shape_of(leaf)), demos.columns[group + path]
        if size > _WIDEST_LISTED or not len(column) or column.dtype == object:
            continue
        scalars = column[:].reshape(len(column), size)
        for name, values in zip(
            names[spans[path]] if names else numbered(prefix, path, leaf),
            scalars.T,
            strict=True,
        ):
            ranges[name] = unflatten(leaf, {"": np.array([values.min(), values.max()])}).tolist()
            if group == "actions" and not isinstance(leaf, Box):
                distinct, counts = np.unique(values, return_counts=True)
                labels = map(str, with_action_labels(demos.schema, unflatten(leaf, {"": distinct})).tolist())
                balance[name] = dict(zip(labels, (counts / len(values)).tolist(), strict=True))
    return ranges, balance


def _actions_copy_observations(demos: Episodes) -> bool:
    """Whether each number of the action equals some number of the observation, in a sample of the steps."""
    steps = Transitions.of(demos)[:: max(1, demos.steps // 1000)]

    def columns(group: str, space: Space, rows: np.ndarray) -> set[bytes]:
        narrow = {
            path: leaf
            for path, leaf in leaves(space).items()
            if math.prod(shape_of(leaf)) <= _WIDEST_LISTED and leaf.dtype != object
        }
        arrays = [unflatten(leaf, {"": demos.columns[group + path][rows]}) for path, leaf in narrow.items()]
        arrays = [each if each.dtype.kind == "U" else each.astype(np.float32) for each in arrays]
        return {column.tobytes() for each in arrays for column in each.reshape(len(rows), -1).T}

    if len(steps) < 10 or not demos.has_actions:
        return False
    actions = columns("actions", demos.action_space, steps.steps)
    return bool(actions) and actions <= columns(
        "observations", demos.observation_space, steps.observation_rows[0]
    )


def _floats(demos: Episodes, group: str, space: Space, rows: np.ndarray) -> np.ndarray:
    """Read those rows of the narrow continuous leaves, as one matrix."""
    paths = [p for p, leaf in leaves(space).items() if isinstance(leaf, Box) and 0 < leaf.low.size <= 64]
    parts = [np.reshape(demos.columns[group + path][rows], (len(rows), -1)) for path in paths]
    return np.hstack([np.zeros((len(rows), 0)), *parts])


def _wide_returns(demos: Episodes) -> tuple[float, float] | None:
    """Return the 10th and 90th percentiles of the returns, if they lie far apart and the starts do not explain it."""
    counted = np.flatnonzero(demos.table["has_rewards"] & ~demos.table["partial"])
    returns = demos.returns[counted]
    if len(returns) < _FEWEST_RETURNS:
        return None
    low, high = np.quantile(returns, [0.1, 0.9]).tolist()
    if not high - low > _WIDE_SHARE * max(abs(low), abs(high)):
        return None
    starts = _floats(demos, "observations", demos.observation_space, demos.observation_offsets[counted])
    design = np.c_[starts, np.ones(len(starts))]
    if (spare := len(returns) - design.shape[1]) < len(returns) / 2:
        return low, high
    residuals = returns - design @ np.linalg.lstsq(design, returns)[0]
    return (low, high) if residuals @ residuals / spare > returns.var(ddof=1) / 2 else None


def _looks_multimodal(demos: Episodes) -> bool:
    """Whether continuous actions differ between episodes in similar states, and more than they do within an episode.

    Noise or a sharp switch makes actions differ too, but as much within an episode as between two.
    """
    steps = Transitions.of(demos)[:_STEPS_COMPARED]

    is_odd = steps.episode % 2 == 1
    if min(is_odd.sum(), (~is_odd).sum()) < 100 or not demos.has_actions:
        return False
    obs = _floats(demos, "observations", demos.observation_space, steps.observation_rows[0])
    actions = _floats(demos, "actions", demos.action_space, steps.steps)
    if not (obs.size and actions.size):
        return False
    from scipy.spatial import KDTree

    obs = (obs - obs.mean(0)) / (obs.std(0) + 1e-12)
    # A position target mostly repeats the position, which would hide the rest.
    design = np.c_[obs, np.ones(len(obs))]
    residuals = actions - design @ np.linalg.lstsq(design, actions)[0]
    rows = np.flatnonzero(is_odd)[:: 1 + is_odd.sum() // 1000]
    distances, nearest = KDTree(obs[~is_odd]).query(obs[rows])
    ends = np.minimum(demos.step_offsets[steps.episode[rows] + 1], len(steps)) - 1
    later = np.minimum(rows[:, None] + np.arange(1, 21), ends[:, None])
    as_far = np.linalg.norm(obs[later] - obs[rows, None], axis=2) >= distances[:, None]
    usable = as_far.any(1) & (distances <= np.quantile(distances, 0.9))
    if usable.mean() < 0.5:  # Other episodes are too far away to compare with.
        return False
    others = (residuals[~is_odd][nearest], residuals[later[np.arange(len(rows)), as_far.argmax(1)]])
    between, within = (((residuals[rows] - each)[usable] ** 2).sum(1).mean() / 2 for each in others)
    least = max(0.25 * residuals.var(0).sum(), 1e-3 * actions.var(0).sum())
    return bool(between > max(least, 1.2 * within))


def _warnings(demos: Episodes, facts: dict[str, Any]) -> list[str]:
    warnings = []
    if constant := [name for name, (low, high) in facts["ranges"].items() if low == high and demos.steps > 1]:
        warnings.append(f"Constant columns, from which nothing can be learned: {listing(constant)}.")
    if _actions_copy_observations(demos):
        warnings.append(
            "Every action equals a part of its own observation, so cloning will only copy that. If the actions are "
            "target positions, import the commanded ones, or shift them up a row with --state-after-action."
        )
    if _looks_multimodal(demos):
        warnings.append(
            "The actions look multimodal: episodes do different things in similar states. bc would average them, so "
            "try `irlkit fit flow`."
        )
    if wide := _wide_returns(demos):
        warnings.append(
            f"The returns spread widely: a tenth lie at or below {as_text(wide[0])}, and a tenth at or above "
            f"{as_text(wide[1])}. Unless that is chance, cloning will copy the poor episodes too. `irlkit fit iql` "
            "learns from the rewards, and `irlkit filter --min-return` keeps only the best."
        )
    if repeated := int(duplicates(demos).sum()):
        warnings.append(
            f"{repeated:,} episode(s) duplicate an earlier one, which inflates held-out scores. "
            "`irlkit filter --unique` removes them."
        )
    for name, shares in facts["action_balance"].items():
        label = max(shares, key=shares.__getitem__)
        if shares[label] >= _DOMINANT_SHARE:
            warnings.append(
                f"One action dominates: {name} is {label} in {shares[label]:.1%} of steps. "
                "A cloned policy may never take another."
            )
    if single := int((demos.lengths == 1).sum()):
        warnings.append(f"{single:,} episode(s) have one step. If that is unexpected, check the end flags.")
    if len(demos) == 1 and demos.steps > 10_000:
        warnings.append(
            "All the steps are in one episode. If that is unexpected, import again with --episode."
        )
    longest = demos.table["terminated"] & (demos.lengths == demos.lengths.max(initial=0))
    if demos.env is None and longest.sum() > 1 and not demos.table["truncated"].any():
        warnings.append(
            f"{longest.sum():,} episodes terminate after exactly {demos.lengths.max():,} steps. If that is a time "
            "limit, import again with --env, or name the flag with --truncated."
        )
    return warnings
