"""Callbacks, checkpoints, resuming, interruptions and divergence."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import IrlkitError, Task
from irlkit.rl import SOLVERS
from irlkit.rl.collector import Collector
from irlkit.rl.on_policy import RewardNormaliser
from irlkit.runs import checkpoint
from tests.experts.test_keyboard import wait_until
from tests.helpers import tiered
from tests.rl.test_deep import DEEP, SMALL, task_for
from tests.rl.worlds import gears

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


def stop_after(rounds):
    return lambda run: len(run.metrics) < rounds


@pytest.fixture
def unbroken_and_resumed(monkeypatch):
    """Runs a fit in one go, and again with a stop after some rounds and a resumption from the folder.

    Episodes in progress cannot be saved, so the unbroken fit drops its own at the same moment.
    """
    collectors, init = [], Collector.__init__
    monkeypatch.setattr(
        Collector,
        "__init__",
        lambda self, *args, **kwargs: collectors.append(self) or init(self, *args, **kwargs),
    )

    def both(fit, rounds):
        def drop_episodes(run):
            if len(run.metrics) == rounds and collectors:
                collectors[-1].restart()

        unbroken = fit(out="unbroken", callback=drop_episodes)
        assert len(fit(out="resumed", callback=stop_after(rounds)).metrics) == rounds < len(unbroken.metrics)
        assert not irlkit.load_run("resumed").manifest.finished
        return unbroken, fit(out="resumed", resume=True)

    return both


def assert_same_run(unbroken, resumed):
    pd.testing.assert_frame_equal(resumed.metrics, unbroken.metrics, check_exact=True)
    assert (resumed.diagnostics, resumed.env_steps) == (unbroken.diagnostics, unbroken.env_steps)
    for role in ("policy", "reward")[: 1 + (unbroken.reward is not None)]:
        np.testing.assert_equal(getattr(resumed, role).describe()[1], getattr(unbroken, role).describe()[1])


@pytest.mark.parametrize("name", tiered([*DEEP, "q-learning"], first=["ppo", "dqn", "q-learning"]))
def test_a_resumed_solver_equals_an_unbroken_one(name, unbroken_and_resumed):
    family = SOLVERS[name].family
    task = Task("FrozenLake-v1") if family == "tabular" else task_for(name, "Gears")
    steps = {"on-policy": 3000, "off-policy": 1000, "tabular": 25_000}[family]
    options = SMALL.get(name, {}) | (
        {"steps_per_update": 2, "batch_size": 8} if family == "off-policy" and name != "gps" else {}
    )
    options |= {"epochs": 2} if name == "ppo" else {}
    unbroken, resumed = unbroken_and_resumed(partial(irlkit.train, name, task, steps=steps, **options), 1)
    assert_same_run(unbroken, resumed)
    assert "trial_score" in resumed.metrics
    longer = irlkit.train(
        name, task, out="resumed", resume=True, steps=steps + (1000 if family == "tabular" else 300)
    )
    assert resumed.env_steps < longer.env_steps <= longer.config["steps"]


_ADVERSARIAL = {
    "steps": 5000,
    "batch_size": 16,
    "hidden": (8,),
    "solver_options": {"hidden": (8,), "epochs": 2},
}
_REPLAYING = {
    "steps": 1100,
    "solver": "dqn",
    "solver_options": {"hidden": (8,), "steps_per_update": 2, "batch_size": 8},
}


@pytest.mark.parametrize(
    ("algorithm", "options", "rounds"),
    [
        ("bc", {"max_updates": 400, "hidden": (8,)}, 3),
        ("bc", {"max_updates": 400, "hidden": (8,)}, 12),
        (
            "dagger",
            {"max_updates": 50, "expert": "builtin", "steps": 900, "round_steps": 200, "round_updates": 20},
            2,
        ),
        ("apprenticeship", {}, 2),
        ("apprenticeship", {"solver": "sarsa", "steps": 8000, "max_iterations": 3}, 2),
        ("apprenticeship", {"solver": "a2c", "steps": 2000, "max_iterations": 2, "features": "one-hot"}, 1),
        ("lp", {"method": "sampled"}, 1),
        ("dqfd", {"pretraining": 40, "steps": 1500, "hidden": (8,), "batch_size": 8}, 1),
        ("gail", _ADVERSARIAL, 2),
        ("gail", _REPLAYING | {"clone": False, "batch_size": 16}, 1),
        pytest.param("airl", _ADVERSARIAL, 2, marks=pytest.mark.long),
        pytest.param("gcl", _ADVERSARIAL, 2, marks=pytest.mark.long),
        pytest.param("sqil", _REPLAYING, 1, marks=pytest.mark.long),
    ],
)
def test_a_resumed_fit_equals_an_unbroken_one(algorithm, options, rounds, unbroken_and_resumed):
    demos = irlkit.record("FrozenLake-v1", episodes=10 if algorithm in ("bc", "lp", "apprenticeship") else 2)
    assert_same_run(*unbroken_and_resumed(partial(irlkit.fit, algorithm, demos, **options), rounds))


def test_that_comparison_notices_a_forgotten_attribute(unbroken_and_resumed, monkeypatch):
    monkeypatch.setattr(RewardNormaliser, "transient", ("_moments",))
    runs = unbroken_and_resumed(
        partial(irlkit.train, "ppo", "test/Gears-v0", steps=3000, epochs=1, **SMALL["ppo"]), 1
    )
    with pytest.raises(AssertionError):
        assert_same_run(*runs)


def test_a_checkpoint_of_the_first_release_is_refused_and_its_run_opens():
    demos = irlkit.record("FrozenLake-v1", episodes=2)
    irlkit.fit("bc", demos, max_updates=100, out="run", callback=stop_after(1))
    Path("run", checkpoint.FILE).write_bytes(checkpoint.pack({"metrics": [], "updates": 25}))
    with pytest.raises(IrlkitError, match="another release"):
        irlkit.fit("bc", demos, out="run", resume=True)
    assert len(irlkit.load_run("run").metrics) == 1


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.long
def test_after_a_signal_the_run_is_usable_and_resumes(number, cli):
    line = "train ppo CartPole-v1 --out run --steps 100000000"
    with subprocess.Popen(
        [sys.executable, "-m", "irlkit", *line.split()], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(Path("run/run.json").exists)
            process.send_signal(number)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    if number == signal.SIGINT:
        assert (process.returncode, "--resume" in said, "Traceback" in said) == (130, True, False)
    reached = cli("info run --json").json["env_steps"]
    assert cli("eval run --episodes 2 --json").json["mean_return"] > 5
    cli(f"train ppo CartPole-v1 --out run --resume --steps {reached + 8000}")
    run = irlkit.load_run("run")
    assert run.manifest.finished
    assert reached in run.metrics["env_steps"].tolist()[:-1]


@pytest.mark.parametrize("name", ["ppo", "reinforce", "dqn", "sac"])
def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(name, monkeypatch):
    def sabotage(run):
        step = torch.optim.Adam.step

        def wild_step(optimiser):
            step(optimiser)
            optimiser.param_groups[0]["params"][-1].data += np.nan

        monkeypatch.setattr(torch.optim.Adam, "step", wild_step)

    with pytest.raises(IrlkitError, match="diverged") as caught:
        irlkit.train(name, task_for(name, "Gears"), out="run", steps=9000, callback=sabotage, **SMALL[name])
    assert "last good checkpoint" in caught.value.__notes__[-1]
    assert all(weights.isfinite().all() for weights in irlkit.load_run("run").policy.network.parameters())


def test_resuming_as_something_else_is_refused(cli):
    demos = irlkit.record("FrozenLake-v1", episodes=4, out="d.h5")
    demos[:2].save("other.h5")
    cli("fit bc d.h5 --out run --max-updates 20 --resume")  # There is nothing to resume, so it starts.
    for line, message in {
        "bc other.h5": "other demonstrations",
        "bc d.h5 --seed 4": "begun with seed 0, and this is 4",
        "maxent d.h5": "a run of bc",
        "bc d.h5 --force": "Choose one",
    }.items():
        assert message in cli(f"fit {line} --out run --resume", code=2).err
    Path("run", checkpoint.FILE).write_bytes(b"damaged")
    assert "damaged" in cli("fit bc d.h5 --out run --resume --device cpu", code=2).err


def test_resuming_runs_no_code_that_the_run_names(cli):
    Path("trap.py").write_text("open('sprung', 'w')\ndef act(state): return 0")
    irlkit.record("FrozenLake-v1", episodes=2, out="d.h5")
    cli("fit dagger d.h5 --out run --expert builtin --steps 50 --max-updates 5")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["options"] |= {"expert": "trap.py:act", "trust": True}
    Path("run/run.json").write_text(json.dumps(manifest))
    assert "an expert to ask" in cli("fit dagger d.h5 --out run --resume --steps 99", code=2).err
    assert not Path("sprung").exists()


def test_tensorboard_gets_every_row_even_inside_the_run():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = irlkit.train("ppo", "test/Gears-v0", steps=5000, out="run", tensorboard="run/events")
    events = EventAccumulator("run/events").Reload().Scalars("return")
    assert [event.step for event in events] == run.metrics["env_steps"].tolist()
    assert [event.value for event in events] == pytest.approx(run.metrics["return"].tolist())


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)


@given(
    st.recursive(
        plain,
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.integers() | st.sampled_from(["dict", "array"]), inner)
        ),
    )
)
def test_any_state_survives_a_checkpoint(value):
    arrays = np.arange(6).reshape(2, 3).T, torch.tensor(2.5)
    Path(checkpoint.FILE).write_bytes(checkpoint.pack({"value": value, "arrays": arrays}))
    state = checkpoint.read_checkpoint(Path())
    assert state["value"] == value
    assert [(type(each), each.tolist()) for each in state["arrays"]] == [
        (type(each), each.tolist()) for each in arrays
    ]


@pytest.mark.usefixtures("brief_pretraining")
def test_a_fine_tuned_dqn_resumes_with_its_buffer_and_settings_intact():
    clone = irlkit.fit("bc", irlkit.record("test/Gears-v0", gears().answer, 5), max_updates=200, hidden=(32,))
    options = {"init": clone, "out": "run", "batch_size": 8, "keep": "last"}
    irlkit.train("dqn", "test/Gears-v0", steps=200, **options)
    run = irlkit.train("dqn", "test/Gears-v0", steps=600, resume=True, **options)
    replay = checkpoint.read_checkpoint(Path("run"))["layout 2"]["learner"]["buffer"]
    links = replay["columns"][-1]
    assert links[links >= 0].min() > replay["protected"] > 100
    assert set(run.metrics["epsilon"]) == {0.01}


def test_a_table_resumes_with_a_few_more_steps():
    irlkit.train("q-learning", "FrozenLake-v1", steps=20_000, out="run")
    assert (
        irlkit.train("q-learning", "FrozenLake-v1", steps=20_050, out="run", resume=True).env_steps <= 20_050
    )
