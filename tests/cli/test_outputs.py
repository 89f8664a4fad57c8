"""No command destroys what it reads or what is not irlkit's, and outputs are whole or absent."""

import errno
import itertools
import os
import shutil
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import irlkit
from irlkit import IrlkitError
from irlkit.cli import main
from irlkit.cli.edit import split
from irlkit.digests import digest_of
from irlkit.files import DEMOS, claim_output
from irlkit.options import describe_input

pytestmark = pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")

FIT = "fit bc d.h5 --max-updates 1"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    demos = irlkit.record("FrozenLake-v1", episodes=6, time_limit=9, out=folder / "d.h5")
    irlkit.fit("bc", demos, max_updates=1, out=folder / "run")
    irlkit.fit("maxent", demos, out=folder / "reward")
    shutil.copy(folder / "d.h5", folder / "run/aggregated.h5")
    for name in ("eps", "other", "set-v0/data"):
        (folder / name).mkdir(parents=True)
    for name in ("eps/e0.csv", "eps/e1.csv"):
        (folder / name).write_text("x,action\n0.5,0\n0.7,1\n")
    for name in (
        "other/run.json",
        "other/model.safetensors",
        "set-v0/data/metadata.json",
        "mine.html",
        "mine.gif",
        "mine.zip",
    ):
        (folder / name).write_text('{"experiment": "mine"}')
    with h5py.File(folder / "mine.h5", "w") as file:
        file["x"] = [1]
    return folder


@pytest.fixture(autouse=True)
def _in_the_study(study, _in_a_scratch_folder):
    shutil.copytree(study, ".", dirs_exist_ok=True)


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "line",
    [
        "split d.h5 --out d.h5 rest.h5",
        "split d.h5 --out rest.h5 link.h5",
        "merge run/aggregated.h5 d.h5 --out d.h5",
        "filter d.h5 --keep 0 --out eps/../d.h5",
        "record FrozenLake-v1 --expert cem --dynamics d.h5 --out d.h5",
        "record FrozenLake-v1 --expert run --out run/aggregated.h5",
        "export d.h5 --to csv --out d.h5",
        "fit bc run/aggregated.h5 --out run",
        "fit dagger d.h5 --expert run --out run",
        "train ppo FrozenLake-v1 --init run --out run",
        "train q-learning FrozenLake-v1 --reward reward --out reward",
        "replan reward --env FrozenLake-v1 --out reward",
    ],
)
def test_force_does_not_replace_a_source(cli, line):
    os.link("d.h5", "link.h5")
    before = contents()
    assert "its own source" in cli(f"{line} --force", code=2).err
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "record FrozenLake-v1 --out mine.h5",
        "import eps --out eps/e1.csv",
        "filter d.h5 --out mine.h5",
        "export d.h5 --out eps/e0.csv",
        "export d.h5 --to minari --out set-v0",
        "export run --out mine.zip",
        "export run --to onnx --out run/policy.safetensors",
        "report run --out d.h5",
        "report run --out mine.html",
        "eval run --gif run/run.json",
        "replay d.h5 --gif mine.gif",
        f"{FIT} --out other",
        f"{FIT} --out eps",
        f"{FIT} --out mine.h5",
    ],
)
def test_force_does_not_replace_what_irlkit_did_not_write(cli, line):
    before = contents()
    assert "even --force leaves it" in cli(f"{line} --force", code=2).err
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "import eps --out new.h5",
        "split d.h5 --out a.h5 b.h5",
        "export d.h5 --out new.csv",
        "export d.h5 --out new.parquet",
        "export d.h5 --to minari --out new-v0",
        "export run --out run/new.zip",
        "report run --episodes 2 --out new.html",
        "replay d.h5 --episode 0 --gif new.gif",
        f"{FIT} --out new",
    ],
)
def test_force_replaces_irlkits_own_output_and_leaves_no_litter(cli, line):
    cli(line)
    names = contents().keys()
    assert "replace it with --force" in cli(line, code=2).err
    cli(f"{line} --force")
    assert contents().keys() == names
    assert not [path for path in names if path.name.endswith((".draft", ".writing"))]


def test_force_replaces_a_damaged_output_and_spares_the_users_files_beside_it(cli):
    Path("cut.h5").write_bytes(Path("d.h5").read_bytes()[:5000])
    cli("filter d.h5 --out cut.h5 --force")
    Path("run/model.safetensors").write_text("mine")
    cli(f"{FIT} --out run --force")
    assert Path("run/model.safetensors").read_text() == "mine"
    Path("reward/run.json").write_bytes(Path("reward/run.json").read_bytes()[:99])
    cli(f"{FIT} --out reward --force")
    assert irlkit.load_run("reward").reward is None


def test_the_current_folder_can_be_the_output(cli):
    here = Path.cwd().stat().st_ino
    cli(f"{FIT} --out .")
    cli(f"{FIT} --out . --force --seed 1")
    assert (irlkit.load_run(".").config["seed"], Path.cwd().stat().st_ino) == (1, here)
    assert len(irlkit.load_demos("d.h5")) == 6


@pytest.mark.parametrize("is_run", [False, True])
def test_outputs_are_committed_together_whichever_rename_fails(monkeypatch, is_run):
    parts = Path("a.h5"), Path("b.h5")
    split(Path("d.h5"), out=parts, share=0.5)
    write = (
        partial(irlkit.load_run("reward").save, "run") if is_run else partial(split, Path("d.h5"), out=parts)
    )
    before, replace = contents(), Path.replace
    for failing in itertools.count():
        calls = itertools.count()

        def flaky(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", flaky)
        with suppress(OSError):
            write(force=True)
            break
        assert contents() == before
    assert failing >= 4


def test_a_failed_write_names_the_output(cli, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert "new.h5: No space left" in cli("filter d.h5 --out new.h5", code=2).err


def test_of_two_writers_to_one_output_one_fails():
    demos = irlkit.load_demos("d.h5")
    with (
        claim_output("new.h5", DEMOS, force=True),
        pytest.raises(IrlkitError, match="Another irlkit is writing"),
    ):
        demos.save("new.h5", force=True)

    def overtaken(state):
        demos.save("new.h5", force=True)
        return 0

    with pytest.raises(IrlkitError, match="already exists"):
        irlkit.record("FrozenLake-v1", overtaken, 1, time_limit=9, out="new.h5")
    assert len(irlkit.load_demos("new.h5")) == 6

    def rival(run):
        with pytest.raises(IrlkitError, match="Another irlkit is writing"):
            irlkit.fit("bc", demos, max_updates=1, out="new", resume=True)
        rivals.append(run)

    rivals = []
    irlkit.fit("bc", demos, max_updates=1, out="new", callback=rival)
    assert rivals


def test_resume_knows_inputs_by_their_contents():
    def fit(file, name):
        pd.DataFrame({"state": range(16), name: range(16)}).to_csv(file, index=False)
        return irlkit.fit("maxent", "d.h5", features=file, out="new", resume=True)

    fit("f.csv", "near")
    assert list(fit("renamed.csv", "near").reward.weights.index) == ["near"]
    with pytest.raises(IrlkitError, match="features"):
        fit("f.csv", "far")


def test_resume_sees_what_code_captures_and_imports():
    def fit(features, out):
        irlkit.fit("maxent", "d.h5", features=features, out=out, resume=True)

    def with_period(period):
        return lambda state, action: {"far": state % period}

    fit(with_period(4), "closure")
    fit(with_period(4), "closure")
    with pytest.raises(IrlkitError, match="other contents for features"):
        fit(with_period(5), "closure")

    Path("lake_settings.py").write_text("PERIOD = 4")
    Path("mine.py").write_text(
        "import numpy, lake_settings\ndef f(s, a): return {'far': s % lake_settings.PERIOD}"
    )
    fit("mine.py:f", "imports")
    fit("mine.py:f", "imports")
    Path("lake_settings.py").write_text("PERIOD = 5")
    with pytest.raises(IrlkitError, match="other contents for features"):
        fit("mine.py:f", "imports")


def test_a_digest_follows_globals_helpers_and_objects():
    def digest(scale=2, helper="x + 1", gain=1):
        namespace = {"__name__": "notebook", "SCALE": scale, "np": np}
        code = f"""
def helper(x): return {helper} if x else helper(1)
class Controller:
    def __init__(self, gain): self.gain = gain
    def act(self, x): return [self.gain * SCALE * np.sign(helper(each)) for each in x]
"""
        exec(code, namespace)
        return digest_of(namespace["Controller"](gain).act)

    assert digest() == digest()
    assert len({digest(), digest(scale=3), digest(helper="x + 2"), digest(gain=2)}) == 4


def test_a_csv_file_is_irlkits_only_as_irlkit_wrote_it(cli):
    cli("export d.h5 --out steps.csv")
    cli("export d.h5 --out steps.csv --force")
    header, first, *_ = Path("steps.csv").read_text().splitlines(keepends=True)
    for name in ("steps.csv", "mine.csv"):
        Path(name).write_text(header + first)
        assert "even --force" in cli(f"export d.h5 --out {name} --force", code=2).err
        assert Path(name).read_text() == header + first


def test_resume_knows_runs_and_code_by_their_contents(cli):
    train = "train q-learning FrozenLake-v1 --reward reward --out new --resume --steps"
    cli(f"{train} 100")
    Path("reward/notes.txt").write_text("mine")
    cli(f"{train} 200")
    cli("fit maxent d.h5 --discount 0.5 --out reward --force")
    assert "other contents for reward" in cli(f"{train} 300", code=2).err

    def fit(features):
        irlkit.fit("maxent", "d.h5", features=features, out="linear", resume=True)

    fit(lambda state, action: {"far": state})
    fit(lambda state, action: {"far": state})
    with pytest.raises(IrlkitError, match="other contents for features"):
        fit(lambda state, action: {"far": state % 4})


@pytest.mark.parametrize(
    "line", ["record FrozenLake-v1 --expert run --out new.h5", "export run --out new.zip"]
)
def test_a_checkpoint_that_is_used_as_a_run_is_pointed_out(cli, line):
    manifest = Path("run/run.json")
    manifest.write_text(manifest.read_text().replace('"finished": true', '"finished": false'))
    assert "is unfinished" in cli(line).err


def test_merge_names_the_file_that_does_not_fit(cli):
    irlkit.record("CartPole-v1", "random", 1, out="pole.h5")
    assert "pole.h5 does not go with d.h5" in cli("merge d.h5 d.h5 pole.h5 --out new.h5", code=2).err


def test_the_help_of_record_groups_its_flags(cli):
    text = cli("record --help").out
    assert all(f"─ {group} ─" in text for group in ("SB3 experts", "Keyboard", "Planners", "Environment"))


def test_control_characters_do_not_reach_the_terminal(cli):
    label = "go\x1b]0;title\x07"
    pd.DataFrame({f"x{label}": [0.1, 0.2, 0.3], "action": [label, "stop", label]}).to_csv(
        "log.csv", index=False
    )
    outcomes = [
        cli("import log.csv --out new.h5"),
        cli("info new.h5"),
        cli("import log.csv --obs y --out x.h5", code=2),
    ]
    for outcome in outcomes:
        assert "go\\x1b]0;title\\x07" in outcome.out + outcome.err
        assert not {"\x1b", "\x07"} & set(outcome.out + outcome.err)


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EROFS])
def test_a_folder_that_takes_no_files_is_named_and_no_other_writer_is_blamed(cli, monkeypatch, code):
    def refusing_new_files(path, flags, *more, open_file=os.open, **options):
        if flags & os.O_CREAT and "drive" in str(path):
            raise OSError(code, os.strerror(code), str(path))
        return open_file(path, flags, *more, **options)

    Path("drive").mkdir()
    monkeypatch.setattr(os, "open", refusing_new_files)
    for command in ("filter d.h5", "record FrozenLake-v1 --expert random --episodes 1"):
        assert "drive is not a writable folder" in cli(f"{command} --out drive/new.h5", code=2).err


def test_answers_that_are_redirected_on_windows_keep_their_letters_and_line_ends(monkeypatch):
    rows = pd.DataFrame({"x": [0.5, 0.7], "action": "進む"})
    irlkit.fit("bc", irlkit.import_demos(rows), max_updates=1, out="new")
    rows.to_csv("rows.csv", index=False)
    monkeypatch.setattr(os, "linesep", "\r\n")
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    with Path("answers.csv").open("w", encoding="cp1252", newline="\r\n") as file, redirect_stdout(file):
        assert main(["predict", "new", "rows.csv"]) == 0
    assert Path("answers.csv").read_bytes().decode() == "action\r\n進む\r\n進む\r\n"


def test_a_formula_is_recorded_whole_and_a_file_by_its_name():
    Path("features.csv").touch()
    assert describe_input("I(price / income) + time") == "I(price / income) + time"
    assert describe_input(str(Path("features.csv").resolve())) == "features.csv"


def test_a_name_in_code_is_not_the_run_of_that_name():
    def features(step):
        return step.fare

    before = digest_of(features)
    Path("fare").mkdir()
    Path("fare/run.json").write_text("{}")
    assert digest_of(features) == before
