"""The one reader for named arrays: any container, with episodes as groups, files, spans or slices of an axis."""

import base64
import json
import os
import pickle
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io
import zarr
from gymnasium import spaces
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import irlkit
from irlkit import Demos, IrlkitError, IrlkitWarning
from tests.helpers import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def walks(lengths, final=False, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "obs": 9 * rng.standard_normal(3) + np.cumsum(0.1 * rng.standard_normal((length + final, 3)), 0),
            "actions": rng.standard_normal((length, 2)),
            "rewards": 1 + rng.random(length),
        }
        for length in lengths
    ]


def assert_holds(demos, episodes):
    assert_same(
        [(e.observations, e.actions, e.rewards) for e in demos], [tuple(e.values()) for e in episodes]
    )


def end_to_end(episodes):
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def padded(episodes, filler=0.0, axis=0):
    longest = max(len(episode["actions"]) for episode in episodes)

    def pad(episode, name):
        rows = longest - len(episode["actions"])
        return np.concatenate([episode[name], np.full((rows, *episode[name].shape[1:]), filler)])

    return {name: np.stack([pad(episode, name) for episode in episodes], axis) for name in episodes[0]}


def write(container, arrays, stem="source"):
    path = Path(f"{stem}.{container}")
    if container == "npz":
        np.savez(path, **arrays)
    elif container == "h5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    elif container == "mat":
        nested = {}
        for name, array in arrays.items():
            *groups, last = name.split("/")
            node = nested
            for group in groups:
                node = node.setdefault(group, {})
            node[last] = array
        scipy.io.savemat(path, nested)
    else:
        root = zarr.open_group(path, mode="w", zarr_format=2 + len(arrays) % 2)
        for name, array in arrays.items():
            root.create_array(name, data=np.asarray(array))
    return path


def lengths_of(episodes):
    return np.array([len(episode["actions"]) for episode in episodes])


def spans_of(episodes):
    ends = np.cumsum(lengths_of(episodes))
    return np.column_stack([ends - lengths_of(episodes), ends])


def real_steps(episodes):
    return np.arange(lengths_of(episodes).max()) < lengths_of(episodes)[:, None]


LAYOUTS = {
    "groups": lambda es: {f"runs/traj_{i + 8}/{k}": v for i, e in enumerate(es) for k, v in e.items()},
    "a group a field": lambda es: {f"{k}/episode_{i + 8}": v for i, e in enumerate(es) for k, v in e.items()},
    "ends": lambda es: (
        {f"data/{k}": v for k, v in end_to_end(es).items()} | {"meta/episode_ends": np.cumsum(lengths_of(es))}
    ),
    "last rows": lambda es: end_to_end(es) | {"episode_ends": np.cumsum(lengths_of(es)) - 1},
    "starts": lambda es: end_to_end(es) | {"episode_starts": np.cumsum(lengths_of(es)) - lengths_of(es)},
    "pairs": lambda es: end_to_end(es) | {"episode_ranges": spans_of(es)},
    "pairs that count from 1": lambda es: end_to_end(es) | {"cuts": spans_of(es) + np.array([1, 0])},
    "starts and last rows": lambda es: (
        end_to_end(es) | {"start": spans_of(es)[:, 0], "stop": spans_of(es)[:, 1] - 1}
    ),
    "uneven depths": lambda es: {
        f"day{i}/{'late/' * (i % 3)}take/{k}": v for i, e in enumerate(es) for k, v in e.items()
    },
    "lengths": lambda es: end_to_end(es) | {"traj_lengths": lengths_of(es).astype(float)},
    "ends by their values": lambda es: end_to_end(es) | {"cu_seqlens": np.cumsum([0, *lengths_of(es)])},
    "groups of steps": lambda es: {
        f"ep_{i + 8}/steps/{k}": v for i, e in enumerate(es) for k, v in e.items()
    },
    "padding and sizes": lambda es: padded(es, 7.0) | {"num_steps": lengths_of(es)},
    "padding and lengths": lambda es: padded(es, 7.0) | {"lengths": lengths_of(es)},
    "padding, time first": lambda es: padded(es, 7.0, axis=1) | {"seq_lens": lengths_of(es)},
    "padding and a mask": lambda es: padded(es, 7.0) | {"mask": real_steps(es).astype(float)},
    "padding marked": lambda es: padded(es, 7.0) | {"padding_mask": ~real_steps(es)},
}


@given(
    st.lists(st.integers(5, 12), min_size=2, max_size=4, unique=True).filter(
        lambda each: each[0] < max(each)
    ),
    st.booleans(),
    st.sampled_from(["npz", "h5", "mat", "zarr"]),
)
@settings(max_examples=8)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_container_gives_the_same_episodes(layout, lengths, final, container):
    episodes = walks(lengths, final)
    assert_holds(irlkit.import_demos(write(container, LAYOUTS[layout](episodes))), episodes)


@pytest.mark.parametrize("container", ["npz", "h5", "mat", "zarr"])
def test_a_file_an_episode(container):
    Path("set").mkdir()
    episodes = walks([4, 6, 5])
    for number, episode in zip([1, 2, 10], episodes, strict=True):
        write(container, episode, f"set/episode_{number}")
    for _ in range(2):  # The second time, the folder also holds the first result.
        assert_holds(irlkit.import_demos("set", out="set/all.h5", force=True), episodes)


def test_a_folder_of_npy_files():
    episodes = walks([4, 6])
    for name, array in LAYOUTS["groups"](episodes).items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"set/{name}.npy", array)
    assert_holds(irlkit.import_demos("set"), episodes)


@pytest.mark.parametrize("lengths", [[4, 6], [5, 5]])
@pytest.mark.parametrize("form", ["records", "lists", "json", "parquet", "struct array", "cells"])
def test_a_record_an_episode(form, lengths):
    source = episodes = walks(lengths, final=True)
    lists = {name: [episode[name] for episode in episodes] for name in episodes[0]}
    plain = pd.DataFrame({name: [array.tolist() for array in arrays] for name, arrays in lists.items()})
    if form == "lists":
        source = lists
    elif form == "json":
        (source := Path("d.jsonl")).write_text("\n".join(map(json.dumps, plain.to_dict("records"))))
    elif form == "parquet":
        plain.to_parquet(source := "d.parquet")
    elif form == "struct array":
        structs = np.array([tuple(e.values()) for e in episodes], [(name, object) for name in lists])
        scipy.io.savemat(source := "d.mat", {"demos": structs})
    elif form == "cells":
        scipy.io.savemat(source := "d.mat", {k: np.fromiter(v, object, 2) for k, v in lists.items()})
    assert_holds(irlkit.import_demos(source), episodes)


def test_matlab_7_3_and_columns_that_are_steps():
    episodes = walks([4, 6])
    with h5py.File("d.mat", "w", userblock_size=512) as file:
        for name in episodes[0]:
            parts = [
                file.create_dataset(f"#refs#/{name}{i}", data=np.atleast_2d(e[name].T))
                for i, e in enumerate(episodes)
            ]
            for part in parts:
                part.attrs["MATLAB_class"] = np.bytes_("double")
            file.create_dataset(f"demos/{name}", data=[[part.ref] for part in parts], dtype=h5py.ref_dtype)
    assert_holds(irlkit.import_demos("d.mat"), episodes)
    with h5py.File("text.mat", "w", userblock_size=512) as file:
        file["obs"], file["#refs#/0"], file["#refs#/1"] = episodes[0]["obs"].T, [[103], [111]], [[110], [111]]
        file["actions"] = np.array([[file[f"#refs#/{i % 2}"].ref for i in range(4)]], h5py.ref_dtype)
        for name, kind in (
            ("obs", "double"),
            ("actions", "cell"),
            ("#refs#/0", "char"),
            ("#refs#/1", "char"),
        ):
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
    assert irlkit.import_demos("text.mat")[0].actions.tolist() == ["go", "no"] * 2
    turned = [{name: array.T for name, array in each.items()} for each in walks([40, 45])]
    assert_holds(irlkit.import_demos(turned), walks([40, 45]))
    with pytest.raises(IrlkitError, match="`axes` episodes,features,steps"):
        irlkit.import_demos([{"obs": turned[0]["obs"], "actions": turned[0]["actions"]}] * 3)
    pages = padded(walks([6, 6]), axis=-1)
    assert_holds(irlkit.import_demos(write("mat", pages), axes="steps,features,episodes"), walks([6, 6]))
    with pytest.raises(IrlkitError, match="`axes` steps,features,episodes"):
        irlkit.import_demos({"obs": pages["obs"][:, :2], "actions": pages["actions"]})
    (long,) = walks([50])
    assert_holds(irlkit.import_demos(write("mat", {name: array.T for name, array in long.items()})), [long])
    square = write("mat", {"obs": long["obs"].T[:2], "actions": long["actions"].T})
    with pytest.raises(IrlkitError, match="`axes` features,steps"):
        irlkit.import_demos(square)
    assert_same(irlkit.import_demos(square, axes="features,steps")[0].actions, long["actions"])


@pytest.mark.parametrize("filler", [0.0, -999.0, np.nan, "repeat"])
def test_padding_that_nothing_marks(filler):
    episodes = walks([4, 9, 6])
    arrays = padded(episodes, 0.0 if filler == "repeat" else filler)
    if filler == "repeat":
        arrays["dones"] = np.arange(9) >= np.array([[3], [8], [5]])
        for index, episode in enumerate(episodes):
            arrays["obs"][index, len(episode["obs"]) :] = episode["obs"][-1]
    assert_holds(irlkit.import_demos(arrays), episodes)


def test_zeros_that_end_a_buffer_or_begin_an_episode_are_asked_about():
    arrays = padded(walks([20, 40]))
    for axes, source in (
        ("steps", {name: array[0] for name, array in arrays.items()}),
        ("episodes,steps", {name: array[:, ::-1] for name, array in arrays.items()}),
    ):
        with pytest.raises(IrlkitError, match=f"padding.* `axes` {axes}"):
            irlkit.import_demos(source)
        assert irlkit.import_demos(source, axes=axes).lengths[0] == 40


def test_integers_padded_with_minus_one_and_states_that_are_minus_one():
    states, actions = [[3, 4, -1, -1], [0, 1, 2, 3]], [[1, 0, -1, -1], [1, 1, 0, 0]]
    assert Demos.from_arrays(states, actions).lengths.tolist() == [2, 4]
    states, actions = [[0, -1, 0, -1], [-1, 0, 1, 2]], [[-1, 1, -1, -1], [1, 1, 1, 1]]
    assert Demos.from_arrays(states, actions).lengths.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("name", "role"), [("first", "start"), ("fin", "terminated"), ("masks", "terminated")]
)
def test_a_flag_under_another_name_is_asked_about(name, role):
    episodes = walks([10, 7, 8])
    flags = np.isin(np.arange(25), [0, 10, 17] if role == "start" else [9, 16, 24])
    arrays = end_to_end(episodes) | {name: ~flags if name == "masks" else flags}
    with pytest.raises(IrlkitError, match=f"`start` {name}"):
        irlkit.import_demos(arrays)
    assert_holds(irlkit.import_demos(arrays, **{role: name}), episodes)


@pytest.mark.parametrize("names", [[0, 1, 2], ["FIRST", "MID", "LAST"]])
def test_step_types_part_episodes_whose_last_row_is_the_final_observation(names):
    episodes = walks([4, 6, 3], final=True)
    kinds = np.concatenate([[0, *[1] * (length - 1), 2] for length in lengths_of(episodes)])

    def log(ahead):
        """Give each episode a dummy action and reward, ahead of the true ones or after them."""
        rows = [
            {k: np.insert(e[k], 0 if ahead else len(e[k]), 0, 0) for k in ("actions", "rewards")}
            for e in episodes
        ]
        return end_to_end(rows) | {"obs": end_to_end(episodes)["obs"], "step_type": np.array(names)[kinds]}

    for ahead in (False, True):
        with pytest.raises(IrlkitError, match="`state_after_action=False`"):
            irlkit.import_demos(log(ahead))
        assert_holds(irlkit.import_demos(log(ahead), state_after_action=ahead), episodes)
    trajectory = log(False) | {"next_step_type": np.roll(kinds, -1), "discount": 1.0 * (np.arange(16) != 10)}
    assert_holds(demos := irlkit.import_demos(trajectory, terminated="discount"), episodes)
    assert demos.table["terminated"].tolist() == [False, True, False]


def test_the_row_that_rlds_calls_last_is_the_final_observation():
    log = {
        "observation": np.arange(7)[:, None] / 10,
        "action": np.array([1, 2, 0, 2, 1, 1, 0]),
        "is_first": np.isin(np.arange(7), [0, 3]),
        "is_last": np.isin(np.arange(7), [2, 6]),
        "is_terminal": np.arange(7) == 2,
    }
    with pytest.raises(IrlkitError, match="state_after_action"):
        irlkit.import_demos(log)
    demos = irlkit.import_demos(log, state_after_action=False)
    assert [(each.actions.tolist(), len(each.observations)) for each in demos] == [
        ([1, 2], 3),
        ([2, 1, 1], 4),
    ]
    assert demos.table[["terminated", "truncated"]].tolist() == [(True, False), (False, True)]
    assert irlkit.import_demos(log, ignore="is_first").steps == 7


def test_an_action_in_the_infos_or_the_statistics_makes_no_episode():
    episodes = walks([4, 6])
    extras = {
        "runs/traj_8/infos/actions": np.ones((4, 2)),
        "stats/actions": np.ones(2),
        "stats/obs": np.ones(3),
    }
    assert_holds(irlkit.import_demos(write("h5", LAYOUTS["groups"](episodes) | extras)), episodes)


def test_an_unlike_episode_at_another_depth_is_refused():
    first, second, third = walks([4, 6, 5])
    with pytest.raises(IrlkitError, match="'obs' differs between episodes"):
        irlkit.import_demos({"old": {"a": first, "b": second}, "c": third | {"obs": third["obs"][:, :2]}})


def test_tuples_of_unlike_parts_keep_them():
    (episode,) = Demos.from_arrays([(np.full(2, t / 2), t % 3) for t in range(6)], np.zeros(6, int))
    assert (episode.observations["0"][3].tolist(), episode.observations["1"][4]) == ([1.5, 1.5], 1)


def test_a_mask_shows_that_integers_are_episodes_and_a_flag_that_flickers_parts_no_episode():
    states = np.arange(30).reshape(3, 10)
    demos = irlkit.import_demos(
        {"obs": states, "actions": states % 2, "mask": np.arange(10) < [[3], [10], [5]]}
    )
    assert [episode.observations.tolist()[-1] for episode in demos] == [2, 19, 24]
    episodes = walks([5, 5], final=True)
    assert_holds(
        irlkit.import_demos(
            write("h5", LAYOUTS["groups"]([e | {"terminated": [0, 1, 0, 0, 1]} for e in episodes]))
        ),
        episodes,
    )


def test_marks_that_do_not_add_up_and_axes_that_do_not_show_are_refused():
    for marks in ({"episode_ends": [4, 7]}, {"starts": [0, 7], "ends": [4, 10]}, {"cuts": [[0, 3], [6, 10]]}):
        with pytest.raises(IrlkitError, match="do not add up to the 10 steps"):
            irlkit.import_demos(end_to_end(walks([4, 6])) | marks)
    rng = np.random.default_rng(0)
    noise = {
        "obs": rng.random((30, 4, 3)),
        "actions": rng.random((30, 4, 1)),
        "dones": rng.random((30, 4)) < 0.2,
    }
    with pytest.raises(IrlkitError, match="`axes` steps,envs"):
        irlkit.import_demos(noise)
    demos = irlkit.import_demos(noise, axes="steps,envs", autoreset="none")
    assert_same(demos.columns["observations"][:30], noise["obs"][:, 0])


ROWS = {"integer": ((), int), "float": ((), float), "pair": ((2,), float), "vector": ((5,), float)}
ROWS |= {"integers": ((2,), int), "matrix": ((3, 3), float), "picture": ((8, 8, 3), np.uint8)}


@given(
    st.sampled_from(list(ROWS)),
    st.sampled_from(["integer", "float", "pair", "vector", "integers", None]),
    st.sampled_from(["rows", "a list of rows", "ids", "a list of episodes", "episodes,steps", "steps,envs"]),
    st.sampled_from([(1, 9), (3, 6), (2, 5), (5, 4), (4, 40), (30, 6)]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
@settings(max_examples=200)
def test_arrays_of_any_shape_give_their_values_or_ask_for_the_axes(
    obs_kind, action_kind, form, size, switches
):
    (count, length), (has_final, has_rewards, is_smooth) = size, switches
    has_grid = form in ("episodes,steps", "steps,envs")
    count, has_final = 1 if "rows" in form else count, bool(has_final and action_kind and form != "ids")
    rng = np.random.default_rng(0)

    def episodes_of(kind, steps):
        shape, dtype = ROWS[kind]
        noise = rng.standard_normal((count, steps, *shape))
        values = 9 * noise[:, :1] + np.cumsum(noise, 1) if is_smooth else 9 * noise
        return np.abs(values + 50).astype(dtype)

    arrays = [episodes_of(obs_kind, length + has_final), action_kind and episodes_of(action_kind, length)]
    arrays.append(1 + rng.random((count, length)) if has_rewards else None)
    arrange = {
        "a list of rows": lambda a: list(a[0]),
        "a list of episodes": list,
        "episodes,steps": np.array,
        "steps,envs": lambda a: a.swapaxes(0, 1),
    }.get(form, np.concatenate)
    given_arrays = [None if array is None else arrange(array) for array in arrays]
    ids = np.repeat(np.arange(count), length) if form == "ids" else None
    # Some inputs are, number for number, one of the two documented forms: a vector a row, and a list of episodes.
    are_numbers = not (ROWS[obs_kind][0] or (action_kind and ROWS[action_kind][0]))
    assume(
        not (has_grid and are_numbers and not has_rewards) and not (form == "a list of rows" and length < 8)
    )
    try:
        demos = Demos.from_arrays(*given_arrays, episode=ids)
    except IrlkitError as error:
        axes = form if has_grid else "episodes,steps" if form == "a list of episodes" else "steps"
        assert f"`axes` {axes}" in str(error)  # noqa: PT017
        demos = Demos.from_arrays(*given_arrays, episode=ids, axes=axes)
    assert demos.lengths.tolist() == [length] * count
    for episode, obs in zip(demos, arrays[0], strict=True):
        assert np.ravel(episode.observations).tolist() == obs.ravel().tolist()


def test_the_usual_shapes_need_no_question():
    rng = np.random.default_rng(0)
    rows, states = rng.random((101, 2)), [[0, 1, 2], [0, 1, 3], [0, 2, 3]]
    assert Demos.from_arrays(rows, rows[1:] / 2).lengths.tolist() == [100]
    assert Demos.from_arrays(states, [[1, 1], [1, 0], [0, 1]]).lengths.tolist() == [2, 2, 2]
    walk = np.cumsum(rows, 0)
    assert Demos.from_arrays(list(walk), list(rows)).lengths.tolist() == [101]


def test_episodes_that_are_nearly_alike_are_not_taken_for_steps():
    rng = np.random.default_rng(0)
    obs = np.linspace(0, 9, 20)[:, None] + 1e-3 * rng.standard_normal((60, 20, 2))
    assert irlkit.import_demos({"obs": obs, "actions": obs / 2}).lengths.tolist() == [20] * 60


def vector_log(env, mode, envs=3, steps=120):
    """Log a vector environment as a user's loop would, beside the episodes that were really played."""
    makers = [
        lambda i=i: irlkit.Recorder(gym.make(env, max_episode_steps=25), f"true{i}.h5") for i in range(envs)
    ]
    vector = gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    obs, _ = vector.reset(seed=0)
    vector.action_space.seed(0)
    rows = []
    for _ in range(steps):
        actions = vector.action_space.sample()
        next_obs, rewards, terminated, truncated, info = vector.step(actions)
        finals = [
            now if final is None else final
            for now, final in zip(next_obs, info.get("final_obs", next_obs), strict=True)
        ]
        rows.append((obs, actions, rewards, terminated, truncated, next_obs, np.array(finals)))
        obs = next_obs
    vector.close()
    names = ["obs", "actions", "rewards", "terminated", "truncated", "next_obs", "final_obs"]
    log = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return log, [episode for i in range(envs) for episode in irlkit.load_demos(f"true{i}.h5")]


def assert_same_steps(demos, true):
    """A final observation may be unknown, but not wrong."""
    assert demos.lengths.tolist() == list(map(len, true))
    for episode, real in zip(demos, true, strict=True):
        np.testing.assert_array_equal(episode.observations, real.observations[: len(episode.observations)])
        np.testing.assert_array_equal(episode.actions, real.actions)
        assert (episode.terminated, episode.truncated) == (real.terminated, real.truncated)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_vector_buffers_give_the_episodes_that_were_played(env, mode):
    log, true = vector_log(env, mode)
    for left_out in (["final_obs"], ["final_obs", "next_obs"], ["final_obs", "next_obs", "rewards"]):
        arrays = {name: array for name, array in log.items() if name not in left_out}
        assert_same_steps(irlkit.import_demos(arrays, env=irlkit.Task(env, time_limit=25)), true)
    assert_same_steps(irlkit.import_demos({name: list(array) for name, array in arrays.items()}), true)
    if mode == "SameStep":
        demos = irlkit.import_demos(log)
        assert_same_steps(demos, true)
        assert demos.table["has_final_observation"].all()


@pytest.mark.parametrize("env", ["Acrobot-v1", "Taxi-v4", "CliffWalking-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_buffer_whose_resets_hardly_show_is_read_right_or_asked_about(env, mode):
    log, true = vector_log(env, mode, envs=2, steps=80)
    flag = {"NextStep": "next-step", "SameStep": "same-step"}[mode]
    for left_out in (["final_obs"], ["final_obs", "next_obs"], ["final_obs", "next_obs", "rewards"]):
        arrays = {name: array for name, array in log.items() if name not in left_out}
        try:
            demos = irlkit.import_demos(arrays, axes="steps,envs")
        except IrlkitError as error:
            assert f"`autoreset` {flag}" in str(error)  # noqa: PT017
            demos = irlkit.import_demos(arrays, axes="steps,envs", autoreset=flag)
        assert demos.lengths.tolist() == list(map(len, true))
        assert (
            mode == "NextStep" or not demos.table["has_final_observation"][demos.table["truncated"]][:3].any()
        )


def test_a_log_that_hints_at_reset_rows_is_asked_about():
    noise = {"obs": np.random.default_rng(0).random((62, 3)), "actions": np.arange(62) % 2}
    with pytest.raises(IrlkitError, match="`autoreset` next-step"):  # The time limit is met a row late.
        irlkit.import_demos(noise | {"truncated": np.isin(np.arange(62), [19, 40, 61])})
    assert len(irlkit.import_demos(noise | {"truncated": np.arange(62) % 20 == 19})) == 4

    log, true = vector_log("Pendulum-v1", "NextStep", envs=1)
    arrays = {name: log[name][:, 0] for name in ("obs", "actions", "rewards", "truncated")}
    arrays["episode"] = np.cumsum(arrays["truncated"]) - arrays["truncated"]
    with pytest.raises(IrlkitError, match="`autoreset` next-step"):
        irlkit.import_demos(arrays)
    assert_same_steps(irlkit.import_demos(arrays, autoreset="next-step"), true)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
@pytest.mark.parametrize(("mode", "has_next"), [("NextStep", False), ("NextStep", True), ("SameStep", True)])
def test_environments_that_share_a_counter_of_episodes_are_asked_about_and_read_right(env, mode, has_next):
    log, true = vector_log(env, mode)
    ends = log["terminated"] | log["truncated"]
    ids = pd.factorize(((np.cumsum(ends, 0) - ends) * 3 + np.arange(3)).ravel())[0]
    log = {name: array.reshape(-1, *array.shape[2:]) for name, array in log.items()} | {"episode": ids}
    ignore, flag = ["final_obs"] + ["next_obs"] * (not has_next), mode.lower().replace("step", "-step")
    with pytest.raises(IrlkitError, match=f"`autoreset` {flag}"):
        irlkit.import_demos(log, ignore=ignore, axes="steps")
    demos = irlkit.import_demos(log, ignore=ignore, axes="steps", autoreset=flag)

    def in_order(episodes):
        return sorted(episodes, key=lambda each: (each.observations[0].tolist(), each.actions.tolist()))

    assert_same_steps(irlkit.Demos.from_episodes(in_order(demos), demos.schema), in_order(true))


def test_a_task_that_goes_on_under_a_new_id_keeps_its_final_observations():
    (walk,) = walks([120], final=True)
    log = {"obs": walk["obs"][:-1], "next_obs": walk["obs"][1:], "actions": walk["actions"]}
    demos = irlkit.import_demos(
        log | {"episode": np.arange(120) // 20, "truncated": np.arange(120) % 20 == 19}
    )
    assert demos.table["has_final_observation"].tolist() == [True] * 6


def loop_log(env, form, episodes, limit=40):
    """Log one environment, with its resets where a form has them, beside the episodes' true lengths."""
    demos, rows = irlkit.record(irlkit.Task(env, time_limit=limit), "random", episodes, seed=0), []
    for episode in demos:
        dones = np.arange(len(episode)) == len(episode) - 1
        rows += zip(episode.observations, episode.actions, dones, strict=False)
        rows += [(episode.observations[-1], episode.actions[0], False)] * (form == "next-step")
    log = dict(zip(["obs", "actions", "dones"], map(np.array, zip(*rows, strict=True)), strict=True))
    log["dones"] = np.append(False, log["dones"][:-1]) if form == "late-flags" else log["dones"]
    return {name: array[:-3] for name, array in log.items()}, demos.lengths.tolist()[:-1]


@pytest.mark.parametrize(
    ("env", "form", "episodes"),
    [
        *((env, form, 2) for env in ("Acrobot-v1", "CartPole-v1") for form in ("next-step", "late-flags")),
        ("FrozenLake-v1", "next-step", 5),
    ],
)
def test_a_short_log_of_one_environment_is_read_right_or_asked_about(env, form, episodes):
    log, lengths = loop_log(env, form, episodes)
    try:
        demos = irlkit.import_demos(log)
    except IrlkitError as error:
        assert f"`autoreset` {form}" in str(error)  # noqa: PT017
        demos = irlkit.import_demos(log, autoreset=form)
    assert demos.lengths.tolist()[: len(lengths)] == lengths
    log, lengths = loop_log(env, "none", episodes)
    assert irlkit.import_demos(log).lengths.tolist()[: len(lengths)] == lengths


@pytest.mark.parametrize(
    ("lengths", "flag", "rewards"),
    [
        ([3, 4], "truncated", None),
        ([4, 3], "truncated", None),
        ([9, 12, 7, 10], "dones", lambda t: t),
        ([9, 12, 7, 10] * 30, "dones", lambda t: np.roll(t, -1) == 0),
    ],
    ids=["a step longer", "a step shorter", "no reward at first", "a reward at the end"],
)
def test_a_plain_loop_whose_resets_do_not_show_needs_no_flag(lengths, flag, rewards):
    t = np.concatenate(list(map(np.arange, lengths)))
    log = {"obs": np.random.default_rng(0).random((len(t), 3)), "actions": t % 2, flag: np.roll(t, -1) == 0}
    log |= {"rewards": 1.0 * rewards(t)} if rewards else {}
    assert irlkit.import_demos(log).lengths.tolist() == lengths


def test_a_plain_loop_may_rest_at_its_start_and_a_maze_may_have_a_start_and_an_end():
    states = np.tile([0, 0, 1, 2, 3, 4, 5, 6], 20)
    log = {"obs": states, "actions": states % 2, "dones": states == 6, "start": [0, 1], "end": [5, 5]}
    assert irlkit.import_demos(log).lengths.tolist() == [8] * 20


def test_a_last_log_of_one_step_is_read():
    first, second, last = walks([20, 20, 1])
    log = end_to_end([first, second]) | {"dones": np.arange(40) == 19}
    assert irlkit.import_demos({"a": log, "b": last | {"dones": [False]}}).lengths.tolist() == [20, 20, 1]


def test_reset_rows_in_a_table_and_flags_that_come_a_row_late():
    log, true = vector_log("CartPole-v1", "NextStep", envs=1)
    table = pd.DataFrame(log["obs"][:, 0]).add_prefix("obs_")
    table = table.assign(
        **{name: log[name][:, 0] for name in ("actions", "rewards", "terminated", "truncated")}
    )
    assert_same_steps(Demos.from_dataframe(table), true)
    assert Demos.from_dataframe(table, autoreset="none").steps == len(table)
    episodes = walks([20, 30, 25])
    late = np.isin(np.arange(75), [20, 50])
    assert_holds(irlkit.import_demos(end_to_end(episodes) | {"dones": late}), episodes)
    late_at_the_end = end_to_end(walks([20, 30, 25, 1])) | {"dones": np.append(late, True)}
    assert_holds(irlkit.import_demos(late_at_the_end), episodes)
    states = {"obs": np.arange(75) % 7, "actions": np.arange(75) % 2, "dones": late}
    assert irlkit.import_demos(states, autoreset="late-flags").lengths.tolist() == [20, 30, 25]


@pytest.mark.parametrize("has_next", [False, True])
def test_repeated_terminal_flags_are_not_one_step_episodes(has_next):
    episodes = walks([40, 40], final=has_next)
    arrays = end_to_end([e | {"obs": e["obs"][:40], "next_obs": e["obs"][-40:]} for e in episodes])
    arrays |= {
        "terminals": np.isin(np.arange(80), [*range(20, 26), *range(33, 40)]),
        "timeouts": np.arange(80) % 40 == 39,
    }
    assert_holds(irlkit.import_demos(write("h5", arrays), ignore=[] if has_next else "next_obs"), episodes)


def test_a_reward_of_0_at_each_start_is_no_reset_where_the_observations_show_otherwise():
    episodes = walks([20, 30, 25, 20])
    for episode in episodes[1:]:
        episode["rewards"][0] = 0
    dones = np.isin(np.arange(95), np.cumsum(lengths_of(episodes)) - 1)
    assert_holds(irlkit.import_demos(end_to_end(episodes) | {"dones": dones}), episodes)


@given(st.integers(0, 10**6), st.integers(2, 5), st.booleans())
@settings(max_examples=60)
def test_chance_makes_no_reset_rows_of_a_log_with_few_states(seed, states, has_ids):
    rng, rows = np.random.default_rng(seed), np.arange(40)
    ends = np.isin(rows, [6, 15, 22, 30])
    ids = np.cumsum(ends) - ends if has_ids else None
    demos = Demos.from_arrays(rng.integers(states, size=40), rows % 2, terminated=ends, episode=ids)
    assert demos.lengths.tolist() == [7, 9, 7, 8, 9]


def test_true_one_step_episodes_stay():
    for demos in (irlkit.record("Blackjack-v1", "random", 40), irlkit.import_demos(walks([30, 1, 1, 30, 1]))):
        steps = demos.transitions()
        obs = np.column_stack(list(steps.obs.values())).astype(float)
        again = Demos.from_arrays(obs, steps.acts[""], terminated=steps.is_last)
        assert again.lengths.tolist() == demos.lengths.tolist()


def test_dict_observations_keep_their_keys_however_the_loop_kept_them():
    rng = np.random.default_rng(0)
    steps = [{"goal": rng.random(2), "arm": {"x": rng.random(), "grip/a": t % 2}} for t in range(7)]
    whole = {
        "goal": np.array([s["goal"] for s in steps]),
        "arm": {k: np.array([s["arm"][k] for s in steps]) for k in ("x", "grip/a")},
    }
    actions = rng.random((6, 2))
    records = [
        {"obs": obs, "action": action, "next_obs": after}
        for obs, action, after in zip(steps, actions, steps[1:], strict=False)
    ]
    for demos in (
        Demos.from_arrays(whole, actions),
        Demos.from_arrays(steps, list(actions)),
        Demos.from_arrays([steps, steps[:4]], [actions, actions[:3]]),
        Demos.from_arrays([whole, whole], [actions, actions]),
        irlkit.import_demos(records),
    ):
        assert isinstance(demos.observation_space["arm"], spaces.Dict)
        np.testing.assert_equal(demos[0].observations, whole)
    assert list(Demos.from_arrays({"goal": whole["goal"]}, actions).observation_space) == ["goal"]


def test_parts_are_chosen_renamed_and_sliced_and_the_rest_is_named():
    (episode,) = walks([5])
    arrays = {
        f"observations/{name}": episode["obs"] + i for i, name in enumerate(["qpos", "qvel", "arm/effort"])
    }
    source = write(
        "h5", arrays | {"action": episode["actions"], "infos/deep/x": np.ones(5), "meta/gain": [1, 2]}
    )
    with pytest.warns(IrlkitWarning) as notes:
        assert list(irlkit.import_demos(source, ignore="qvel").observation_space) == ["arm", "qpos"]
    assert all(
        name in " ".join(str(note.message) for note in notes) for name in ("infos.deep.x", "meta.gain")
    )
    assert_same(irlkit.import_demos(source, obs="observations/qvel")[0].observations, episode["obs"] + 1)
    renamed = irlkit.import_demos(source, obs=["hand=qpos[:2]", "effort"])[0].observations
    np.testing.assert_equal(renamed, {"hand": episode["obs"][:, :2], "arm": {"effort": episode["obs"] + 2}})
    with pytest.raises(IrlkitError, match="no column 'qpso'"):
        irlkit.import_demos(source, obs="qpso")


def test_unconventional_names_flags_that_stay_set_and_success_of_a_group():
    episodes = walks([5, 7])
    with h5py.File("d.h5", "w") as file:
        for name, episode in zip(["anna", "bert"], episodes, strict=True):
            group = file.create_group(name)
            group.update(
                {
                    "sensors/q": episode["obs"],
                    "out/torque": episode["actions"],
                    "out/gain": episode["rewards"],
                }
            )
            group["done"], group.attrs["success"] = np.arange(len(episode["obs"])) > 2, name == "bert"
    demos = irlkit.import_demos("d.h5", obs="q", action="torque", reward="gain")
    assert_holds(demos, episodes)
    assert [(e.name, e.terminated, e.success) for e in demos] == [("anna", True, False), ("bert", True, True)]


@pytest.mark.parametrize("packed", [False, True])
def test_rllib_batches_that_cut_across_episodes(packed):
    episodes = walks([5, 7], final=True)
    steps = end_to_end([e | {"obs": e["obs"][:-1], "new_obs": e["obs"][1:]} for e in episodes])
    steps |= {"eps_id": np.repeat([91, 17], [5, 7]), "terminateds": np.isin(np.arange(12), [4, 11])}

    def column(name, array):
        if packed and name.endswith("obs"):
            return base64.b64encode(pa.compress(pickle.dumps(array), "lz4", asbytes=True)).decode()
        return array.tolist()

    batches = [
        {k: column(k, v[rows]) for k, v in steps.items()} | {"infos": [{}] * 6}
        for rows in (slice(6), slice(6, 12))
    ]
    lines = [
        {"type": "MultiAgentBatch", "count": 6, "policy_batches": {"default_policy": b}} for b in batches
    ]
    Path("output.json").write_text("\n".join(map(json.dumps, lines)))
    assert_holds(irlkit.import_demos("output.json"), episodes)


def test_a_matlab_file_that_crashes_its_parser_is_refused():
    source = write("mat", walks([4])[0])
    content = bytearray(source.read_bytes())
    content[content.index(b"obs") + 4] = 200  # The type of the numbers.
    source.write_bytes(content)
    with pytest.raises(IrlkitError, match="damaged"):
        irlkit.import_demos(source)


def test_a_zarr_store_cannot_name_a_codec_that_runs_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    source = write("zarr", walks([4])[0] | {"extra": np.ones(4)})
    metadata = source / "obs" / ".zarray"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"compressor": {"id": "pickle"}}))
    (source / "obs" / "0.0").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(IrlkitError, match="codec 'pickle'"):
        irlkit.import_demos(source)
    assert not Path("sprung").exists()


def test_links_and_loops_in_hdf5_are_not_followed():
    source = write("h5", walks([4])[0])
    with h5py.File(source, "r+") as file:
        file["infos/loop"] = file["/"]
        assert irlkit.import_demos(write("h5", walks([4])[0], "other")).steps == 4
    assert irlkit.import_demos(source).steps == 4
    with h5py.File(source, "r+") as file:
        del file["obs"]
        file["obs"] = h5py.ExternalLink("other.h5", "obs")
    with pytest.raises(IrlkitError, match="is a link"):
        irlkit.import_demos(source)
