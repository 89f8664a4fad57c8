"""Callbacks, checkpoints, resuming, interruptions and divergence."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import irlkit
from irlkit import IrlkitError
from irlkit.runs import checkpoint
from tests.experts.test_keyboard import wait_until
from tests.rl.test_deep import DEEP, SMALL, task_for
from tests.rl.worlds import gears

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")


def stop_after(rounds):
    return lambda run: len(run.metrics) < rounds


def saved_state(folder):
    return checkpoint.pack(checkpoint.read_checkpoint(Path(folder)))


@pytest.mark.parametrize("name", DEEP)
def test_every_solver_resumes_with_all_that_it_had(name):
    task, steps = task_for(name, "Gears"), 1200 if name in ("sac", "td3", "ddpg") else 4500
    first = irlkit.train(name, task, out="run", steps=steps, callback=stop_after(1), **SMALL[name])
    assert not irlkit.load_run("run").manifest.finished
    whole = irlkit.train(name, task, out="run", resume=True)
    assert first.env_steps < steps - 200 < whole.env_steps <= steps
    assert whole.metrics["env_steps"].is_monotonic_increasing
    assert whole.metrics.iloc[0].dropna().to_dict() == first.metrics.iloc[0].to_dict()
    # Loaded and saved again with nothing left to do, the state is the same to the byte.
    before = saved_state("run")
    assert irlkit.train(name, task, out="run", resume=True, device="cpu").manifest.finished
    assert saved_state("run") == before
    assert irlkit.train(name, task, out="run", resume=True, steps=steps + 300).env_steps > whole.env_steps


@pytest.mark.parametrize(
    ("algorithm", "options", "rounds"),
    [
        ("bc", {"max_updates": 400}, 3),
        ("bc", {"max_updates": 400}, 12),
        (
            "dagger",
            {"max_updates": 50, "expert": "builtin", "steps": 900, "round_steps": 200, "round_updates": 20},
            2,
        ),
        ("apprenticeship", {}, 2),
        ("lp", {"method": "sampled"}, 1),
    ],
)
def test_a_resumed_fit_equals_an_unbroken_one(algorithm, options, rounds):
    demos = irlkit.record("FrozenLake-v1", episodes=10)
    whole = irlkit.fit(algorithm, demos, **options)
    assert len(irlkit.fit(algorithm, demos, out="run", callback=stop_after(rounds), **options).metrics) < len(
        whole.metrics
    )
    resumed = irlkit.fit(algorithm, demos, out="run", resume=True, **options)
    assert resumed.metrics.equals(whole.metrics)
    assert resumed.diagnostics == whole.diagnostics


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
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


def test_a_fine_tuned_dqn_resumes_with_its_buffer_and_settings_intact():
    clone = irlkit.fit("bc", irlkit.record("test/Gears-v0", gears().answer, 5), max_updates=200, hidden=(32,))
    options = {"init": clone, "out": "run", "batch_size": 8, "keep": "last"}
    irlkit.train("dqn", "test/Gears-v0", steps=200, **options)
    run = irlkit.train("dqn", "test/Gears-v0", steps=600, resume=True, **options)
    replay = checkpoint.read_checkpoint(Path("run"))["solver"]["replay"]
    links = replay["columns"][-1]
    assert links[links >= 0].min() > replay["protected"] > 100
    assert set(run.metrics["epsilon"]) == {0.01}


@pytest.mark.parametrize("algorithm", ["gail", "airl"])
def test_an_adversarial_fit_resumes_with_all_that_it_had(algorithm):
    demos = irlkit.record("test/Ledge-v0", lambda seen: int(seen[0] > 0.2), 2)
    options = {"out": "run", "steps": 5000, "clone": False, "batch_size": 16}
    irlkit.fit(algorithm, demos, callback=stop_after(1), **options)
    assert irlkit.fit(algorithm, demos, resume=True, **options).manifest.finished
    before = saved_state("run")
    irlkit.fit(algorithm, demos, resume=True, device="cpu", **options)
    assert saved_state("run") == before


def test_a_table_resumes_with_a_few_more_steps():
    irlkit.train("q-learning", "FrozenLake-v1", steps=20_000, out="run")
    assert (
        irlkit.train("q-learning", "FrozenLake-v1", steps=20_050, out="run", resume=True).env_steps <= 20_050
    )
