from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import irlkit
from tests.helpers import assert_same


def test_import_prints_the_spaces_and_info_points_out_trouble(cli):
    rows = [(0, 0.5, 1.0, "go")] + [(e, t / 7, 1.0, "wait") for e in (1, 2) for t in range(9)]
    pd.DataFrame(rows, columns=["run", "x", "<b>fixed</b>", "move"]).to_csv("log.csv", index=False)
    assert (
        "Categories('go', 'wait')"
        in cli("import log.csv --episode run --obs x *fixed* --action move --out d.h5").out
    )
    facts = cli("info d.h5 --json").json
    assert (facts["mean_return"], facts["lengths"]["max"], facts["endings"]["unknown"]) == (None, 9, 3)
    assert facts["action_balance"]["move"]["go"] == pytest.approx(1 / 19)
    assert facts["algorithms"]["bc"]["allowed"]
    text = cli("info d.h5").out
    for trouble in ("Constant columns", "duplicate", "move is wait in 94.7%", "one step", "x: 0 to 1.143"):
        assert trouble in text
    page = irlkit.load_demos("d.h5")._repr_html_()
    assert ("&lt;b&gt;fixed" in page, "<b>" in page) == (True, False)


def test_clean_data_has_no_warnings(cli):
    cli("record CartPole-v1 --episodes 2 --out d.h5")
    assert cli("info d.h5 --json").json["warnings"] == []


def test_merge_split_filter(cli):
    demos = irlkit.record("CartPole-v1", "random", 10, out="d.h5")
    cli("split d.h5 --out a.h5 b.h5 --share 0.3")
    cli("merge a.h5 b.h5 b.h5 --out all.h5")
    cli("filter all.h5 --unique --out unique.h5")
    assert [len(irlkit.load_demos(f"{name}.h5")) for name in ("a", "b", "all", "unique")] == [7, 3, 13, 10]
    cli("filter d.h5 --min-return 18 --drop 0 1 --out good.h5")
    assert_same([e for e in demos[2:] if e.total_reward >= 18], irlkit.load_demos("good.h5"))
    assert_same(demos.filter(lambda e: e.seed != demos[3].seed), demos.drop([3]))
    irlkit.record("Acrobot-v1", "builtin", 1, out="other.h5")
    assert "observation space" in cli("merge d.h5 other.h5 --out x.h5", code=2).err
    assert "no episode 10" in cli("filter d.h5 --drop 10 --out x.h5", code=2).err
    assert "None of the 10" in cli("filter d.h5 --min-return 999 --out x.h5", code=2).err
    assert not Path("x.h5").exists()


def test_replay_finds_where_the_world_differs(cli):
    demos = irlkit.record(irlkit.Task("Pendulum-v1", time_limit=10), episodes=2, out="d.h5")
    assert "2 of 2" in cli("replay d.h5 --gif replay.gif").out
    assert Image.open("replay.gif").n_frames > 2
    assert "0 of 2" in cli("replay d.h5 --env-kwargs g=2.0").out
    demos.columns["actions"][14] = -demos.columns["actions"][14] + 0.5
    assert irlkit.replay(demos)["diverges_at"].tolist() == [pd.NA, 5]


def test_info_shows_that_no_episode_succeeded(cli):
    Path("log.csv").write_text("episode,obs,action,success\n0,1,0,0\n0,2,1,0\n")
    cli("import log.csv --out d.h5")
    assert ["success", "rate", "0"] in map(str.split, cli("info d.h5").out.splitlines())


def test_import_refuses_an_option_that_the_source_has_no_use_for(cli):
    Path("log.csv").write_text("obs,action,split\n1,0,train\n2,1,test\n")
    assert "--split does not apply" in cli("import log.csv --obs obs --split train --out d.h5", code=2).err
    cli("import log.csv --obs obs --out d.h5")
    assert "--no-actions does not apply" in cli("import d.h5 --no-actions --out e.h5", code=2).err


@pytest.mark.parametrize("flag", ["--env-kwargs is_slippery=false", "--env-kwargs.is_slippery false"])
def test_an_environments_keywords_are_read_alike_in_either_form(cli, flag):
    cli(f"train value-iteration FrozenLake-v1 {flag} --out run")
    assert irlkit.load_run("run").schema.task["kwargs"] == {"is_slippery": False}
