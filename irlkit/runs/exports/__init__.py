"""Exporting a run's policy, for use without irlkit. A file is kept only if it gives the policy's own actions."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Space

from irlkit.data.availability import MASK, mask_width
from irlkit.data.spaces import Leaves, category_ranges, leaves, shape_of, take, text_leaves
from irlkit.data.store import as_demos
from irlkit.errors import IrlkitError
from irlkit.files import POLICY, PathLike, claim_output, replacing
from irlkit.models.policy import Policy, Step
from irlkit.runs.run import Run, as_run

_BY_ENDING = {".zip": "sb3", ".onnx": "onnx"}
_EPISODES, _STEPS = 8, 32
_MAX_DISAGREEMENT = 0.02
"""The share of actions that may differ, since rounding can break a near tie the other way."""


def export_policy(run: Run | PathLike, out: PathLike, *, to: str | None = None, force: bool = False) -> str:
    """Write the policy, check the file's actions against its own, and return the name of the call that opens it.

    Args:
        run: A run, or its folder.
        out: The file to write.
        to: sb3 or onnx; by default as the name's ending says (.zip or .onnx).
        force: Replace the file if it exists.
    """
    out, run = Path(out), as_run(run)
    to = to or _BY_ENDING.get(out.suffix.lower())
    if to not in _BY_ENDING.values():
        raise IrlkitError("A policy is exported to Stable-Baselines3 or ONNX. End the name in .zip or .onnx.")
    policy = run.require_policy()
    if text_leaves(policy.observation_space):
        raise IrlkitError("A policy that reads text cannot be exported. Use irlkit.load_run.")
    run.manifest.warn_if_unfinished()
    with claim_output(out, POLICY, force=force), replacing(out) as draft:
        if to == "onnx":
            from irlkit.runs.exports.onnx import write_onnx

            opener, step = write_onnx(policy, draft)
        else:
            from irlkit.runs.exports.sb3 import write_sb3

            opener, step = write_sb3(policy, run.config.get("solver", run.algorithm), draft)
        if (share := _disagreement(policy, step, _sample_observations(run))) > _MAX_DISAGREEMENT:
            remedy = "Export to ONNX." if to == "sb3" else "Use irlkit.load_run."
            raise IrlkitError(
                f"The exported policy chose other actions for {share:.0%} of a sample of observations, so {out} was "
                f"not written. {remedy}"
            )
    return opener


def _disagreement(policy: Policy, step: Step, observations: Leaves) -> float:
    """The share of rows on which the two act differently. Each carries its own state through several episodes."""
    if policy.needs_masks:
        shape = (_EPISODES * _STEPS, mask_width(policy.action_space))
        observations = observations | {MASK: np.random.default_rng(0).random(shape) < 0.5}
    state = exported_state = None
    expected, exported = [], []
    for t in range(_STEPS):
        obs = take(observations, slice(t, None, _STEPS))
        actions, state = policy.act(obs, state, np.full(_EPISODES, t == 0), True)
        expected.append(actions)
        actions, exported_state = step(obs, exported_state)
        exported.append(actions)
    agrees = np.ones(_EPISODES * _STEPS, bool)
    for path, leaf in leaves(policy.action_space).items():
        want, got = (
            np.array([each[path] for each in side], float).reshape(len(agrees), -1)
            for side in (expected, exported)
        )
        is_real = np.issubdtype(leaf.dtype, np.floating)
        tolerance = 1e-3 * np.ptp(want, axis=0) + 1e-5 * np.abs(want) + 1e-7 if is_real else 0
        agrees &= (np.abs(got - want) <= tolerance).all(1)
    return float(1 - agrees.mean())


def _sample_observations(run: Run) -> Leaves:
    """Draw demonstrated observations or, where there are none to be had, values of the space."""
    rng, count = np.random.default_rng(0), _EPISODES * _STEPS
    space = run.require_policy().observation_space
    with suppress(IrlkitError):
        if run.demos is not None and (demos := as_demos(run.demos)).observation_space == space:
            steps = demos.transitions()
            return steps[np.sort(rng.integers(len(steps), size=count))].obs
    return {path: _sample(leaf, count, rng).astype(leaf.dtype) for path, leaf in leaves(space).items()}


def _sample(leaf: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    shape = (count, *shape_of(leaf))
    if not isinstance(leaf, Box):
        start, size = category_ranges(leaf)
        return (start + rng.integers(size, size=(count, len(size)))).reshape(shape)
    low, high = (bound.astype(float).clip(-1e30, 1e30) for bound in (leaf.low, leaf.high))
    return np.where(
        high - low < 1e9, rng.uniform(low, high, shape), rng.standard_normal(shape).clip(low, high)
    )
