import base64
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from matplotlib.figure import Figure

import irlkit
from experiments.verdict_cases import HAZARDS
from irlkit import plots
from irlkit.algorithms import ALGORITHMS
from tests.algorithms.test_contract import fitted, in_actions_of
from tests.helpers import lake, tiered

pytestmark = [
    pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning"),
    pytest.mark.usefixtures("brief_checks"),
]

HOSTILE = "<script>alert(1)</script>$\\frac{$"


def page(path="r.html"):
    return BeautifulSoup(Path(path).read_text(encoding="utf-8"), "html.parser")


def new_axes():
    return Figure().subplots()


@pytest.mark.parametrize("algorithm", tiered(ALGORITHMS, first=["bc", "maxent"]))
def test_every_algorithm_gets_a_page_with_the_numbers_of_eval(algorithm, cli):
    in_actions_of(algorithm, lake()).save("d.h5")
    fitted(algorithm).save("run")
    cli("report run --demos d.h5 --out r.html --episodes 5 --refits 0")
    printed, html = cli("eval run --demos d.h5 --json --episodes 5 --refits 0").json, page()
    assert html.body.find(["p", "table", "img"]).parent.select_one(".sentence").text == printed["verdict"]
    assert [each.text for each in html.select(".answers b")] == [
        each["answer"] for each in printed["answers"].values()
    ]
    assert len(html.select(".verdict img")) == 1
    shown = {row.th.contents[0]: row.td.text.split()[0] for row in html.select(".checks tr")[1:]}
    assert shown == {name: f"{round(row['value'], 3) + 0:.3f}" for name, row in printed["checks"].items()}
    assert all(image["src"].startswith("data:image/") for image in html.select("img"))
    assert html.select("img[src^='data:image/gif']")
    assert not html.select("script, link, [href^=http]")


def hostile_run():
    rng = np.random.default_rng(0)
    state = rng.integers(3, size=600)
    chosen = np.where(rng.random(600) < 0.2 + 0.3 * state, HOSTILE, "_wait")
    frame = pd.DataFrame(
        {"episode": np.arange(600) // 30, HOSTILE: [f"{HOSTILE}{s}" for s in state], "action": chosen}
    )
    return irlkit.fit("maxent", irlkit.Demos.from_dataframe(frame, obs=HOSTILE), per_action=True)


def test_users_labels_stay_text():
    run = hostile_run()
    judgement = irlkit.report({HOSTILE: run, "again": run}, "r.html", refits=0)[HOSTILE]
    for html in (page(), *(BeautifulSoup(each._repr_html_(), "html.parser") for each in (run, judgement))):
        assert not html.select("script")
    assert HOSTILE in page().text
    assert HOSTILE in BeautifulSoup(run._repr_html_(), "html.parser").text


@pytest.mark.long
def test_runs_are_compared_and_nothing_is_overwritten(cli):
    irlkit.record(HAZARDS, episodes=20, out="d.h5")
    cli("fit maxent d.h5 --features one-hot --out a/run")
    cli("fit lp d.h5 --out b/run")
    cli("report a/run b/run --out r.html --refits 0 --episodes 2")
    assert [each.text for each in page().table.tr.select("th")[1:]] == ["run (1)", "run (2)"]
    assert page().select("img[alt*='rank policies']")
    assert "--force" in cli("report a/run --out r.html", code=2).err


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.slow
def test_the_page_fits_a_real_browser(width, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    irlkit.report({"a_long_name_" * 9: hostile_run()}, "r.html", refits=0)
    Path("frame.html").write_text(
        f"<iframe src=r.html width={width} height=9000 onload='const d = this.contentDocument;"
        "document.title = [d.documentElement.scrollWidth, [...d.images].filter(i => i.naturalWidth).length]'></iframe>"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update"
    command = [
        browser,
        *flags.split(),
        "--disable-sync",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path}/profile",
    ]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run(
        [*command, "--dump-dom", (tmp_path / "frame.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    scrolled, loaded = map(int, BeautifulSoup(dom.stdout, "html.parser").title.text.split(","))
    assert scrolled <= width
    assert loaded == len(page().select("img")) > 3


def test_maps_mask_what_was_never_reached_and_centre_their_scale():
    demos = irlkit.record(HAZARDS, episodes=5)
    run, ax = irlkit.fit("maxent", demos, features="one-hot"), new_axes()
    assert plots.reward_map(run, ax=ax) is ax
    mesh, seen = ax.collections[0], np.unique(np.concatenate([episode.observations for episode in demos]))
    np.testing.assert_array_equal(np.flatnonzero(~mesh.get_array().mask), seen)
    np.testing.assert_allclose(mesh.get_array().compressed(), run.reward.table[seen])
    assert mesh.norm(0) == 0.5
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("column", "row")


def test_arrows_point_the_way_that_the_policy_goes():
    task = irlkit.Task("irlkit/Gridworld-v0", {"layout": ["G..", "...", "..."], "noise": 0.0})
    arrows = plots.policy_map("true", env=task, ax=new_axes()).collections[1]
    assert ((arrows.U + arrows.V).round(6) == -1).all()


def test_a_slice_shows_the_reward_over_the_named_inputs():
    demos = irlkit.record("Pendulum-v1", episodes=2)
    ax = plots.reward_slice(lambda s, a, after: s[:, 2], demos, "obs_0", "obs_2", ax=new_axes())
    values = ax.collections[0].get_array()
    assert np.ptp(values, axis=1).max() < 1e-5
    assert (np.diff(values[:, 0]) > 0).all()
    with pytest.raises(irlkit.IrlkitError, match="obs_1"):
        plots.reward_slice(lambda s, a, after: s[:, 2], demos, "speed", ax=new_axes())


def deterministic_model(edges, count, **options):
    neighbours = [[b for a, b in edges if a == s] + [a for a, b in edges if b == s] for s in range(count)]
    width = max(map(len, neighbours))
    return irlkit.TabularMDP(np.eye(count)[[np.resize(each, width) for each in neighbours]], **options)


def test_a_tree_is_drawn_in_levels_and_a_graph_at_its_coordinates():
    edges, rewards = [((child - 1) // 2, child) for child in range(1, 15)], np.arange(15.0)
    lines, _, nodes = plots.reward_map(rewards, mdp=deterministic_model(edges, 15), ax=new_axes()).collections
    assert len(lines.get_segments()) == 14
    np.testing.assert_array_equal(nodes.get_array(), rewards)
    x, y = nodes.get_offsets().T
    assert all(y[parent] > y[child] for parent, child in edges)
    assert x[1] == pytest.approx(x[3:5].mean())

    points = np.random.default_rng(0).random((15, 2))
    placed = deterministic_model([*edges, (7, 14)], 15, coordinates=points)
    np.testing.assert_allclose(
        plots.value_map(rewards, mdp=placed, ax=new_axes()).collections[2].get_offsets(), points
    )
    arrows = plots.policy_map(rewards, mdp=placed, ax=new_axes()).collections[3]
    np.testing.assert_allclose([arrows.U[6], arrows.V[6]], points[14] - points[6])

    chain = deterministic_model([(s, s + 1) for s in range(14)], 15)
    assert len(plots.reward_map(rewards, mdp=chain, ax=new_axes()).lines) == 1


def test_labels_in_any_script_reach_the_browser_as_text():
    rng, names = np.random.default_rng(0), ["東京", "दिल्ली", "القاهرة"]
    frame = pd.DataFrame(
        {"episode": np.arange(200) // 20, "city": rng.choice(names, 200), "action": rng.integers(2, size=200)}
    )
    irlkit.report(
        irlkit.fit("maxent", irlkit.Demos.from_dataframe(frame, obs="city"), features="one-hot"),
        "r.html",
        refits=0,
    )
    picture = base64.b64decode(page().select_one(".verdict img")["src"].partition(",")[2]).decode()
    assert all(f"{name}</text>" in picture for name in names)


def test_one_very_long_episode_is_drawn_in_part():
    rng = np.random.default_rng(0)
    demos = irlkit.Demos.from_arrays(rng.integers(50, size=300_000), rng.integers(2, size=300_000))
    ax = plots.trajectories(np.arange(50.0), demos, ax=new_axes())
    assert max(len(line.get_xdata()) for line in ax.lines) == 2000
    ax.figure.savefig("episodes.png")


def test_an_animation_looks_for_no_screen(monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER")
    drivers = set()
    irlkit.evaluate(
        lambda obs: drivers.add(os.environ.get("SDL_VIDEODRIVER")) or 0, "CartPole-v1", 1, gif="a.gif"
    )
    assert drivers == {"dummy", None}
    assert "SDL_VIDEODRIVER" not in os.environ


def test_task_flags_change_each_runs_own_task(cli):
    for name in ("FrozenLake-v1", "FrozenLake8x8-v1"):
        irlkit.train("value-iteration", name, out=name)
    cli("report FrozenLake-v1 FrozenLake8x8-v1 --out r.html --episodes 2 --env-kwargs is_slippery=false")
    assert "episodes of FrozenLake8x8-v1" in page().text


def test_a_reward_that_lacks_its_code_leaves_a_report_on_the_policy():
    irlkit.record("Pendulum-v1", episodes=2, time_limit=60).save("demos.h5")
    options = {"features": lambda obs: {"height": obs[0]}, "steps": 2500, "max_iterations": 1}
    irlkit.fit("apprenticeship", "demos.h5", solver="ppo", out="run", **options)
    (judgement,) = irlkit.report("run", "report.html", episodes=2).values()
    assert "only the policy is judged" in " ".join(judgement.gaps)
