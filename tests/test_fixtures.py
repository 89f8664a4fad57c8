"""Files that this version wrote, which every later one must open. Never write them again: add a folder."""

import json
from pathlib import Path

import numpy as np
import pytest

import irlkit
from irlkit.runs.run import _KINDS

FOLDERS = sorted((Path(__file__).parent / "fixtures").iterdir())


def behaviour(run):
    """Its actions along a demonstrated episode, and then its rewards."""
    episode, state, numbers = irlkit.load_demos(run.demos)[0], None, []
    seen = (
        np.column_stack(episode.observations)
        if isinstance(episode.observations, tuple)
        else episode.observations
    )
    for observation in seen[: min(len(episode), 4)]:
        given = tuple(observation) if isinstance(episode.observations, tuple) else observation
        action, state = run.policy.predict(given, state)
        numbers += np.ravel(action).tolist()
        numbers += [] if run.reward is None else run.reward(given, action, given).tolist()
    return numbers


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_stored_files_open_whole_and_act_as_they_did(folder):
    expected = json.loads((folder / "expected.json").read_text())
    for name, digest in expected["demos"].items():
        assert irlkit.load_demos(folder / name).content_hash() == digest
    for name, numbers in expected["runs"].items():
        run = irlkit.load_run(folder / name)
        assert behaviour(run) == pytest.approx(numbers, abs=1e-4), name
        assert len(run.metrics)
        assert (run.aggregated is not None) == (folder / name / "aggregated.h5").exists()


def test_every_stored_kind_has_a_fixture():
    manifests = [json.loads(path.read_text()) for folder in FOLDERS for path in folder.glob("*/run.json")]
    assert {model["kind"] for each in manifests for model in each["models"].values()} == set(_KINDS)
