"""A sweep's file, and the jobs that it stands for. Every one is checked before any starts."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, get_origin

from pydantic import Field, PositiveInt

from irlkit.algorithms import find_algorithm
from irlkit.api.fit import check_fit
from irlkit.data.demos import Demos
from irlkit.data.store import load_demos
from irlkit.digests import digest_of, input_path
from irlkit.envs.user_code import search_also
from irlkit.errors import IrlkitError, unknown
from irlkit.evaluation.returns import named_measures
from irlkit.files import PathLike
from irlkit.options import BaseOptions, is_input, read_toml
from irlkit.versions import installed_versions

MAX_RUNS = 10_000
_MAX_PROBLEMS = 10


class SweepFile(BaseOptions):
    demos: list[str] = Field(min_length=1)
    algorithms: list[str] = Field(min_length=1)
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(default=[0], min_length=1)
    episodes: list[PositiveInt] = Field(default_factory=list)
    env: str | dict[str, str] | None = None
    eval_episodes: PositiveInt = 50
    success: str | None = None
    measures: list[str] = Field(default_factory=list)
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    algorithm: str
    demos: str
    """The demonstrations' path, as the sweep's file gives it."""
    episodes: int
    """How many of the file's first episodes to use."""
    env: str | None
    options: dict[str, Any]
    varied: dict[str, Any]
    """The options that differ within the sweep."""
    eval_episodes: int
    home: Path
    """The folder of the sweep's file."""
    success: str | None = None
    measures: tuple[str, ...] = ()
    seed: int = 0
    inputs: str = ""
    """A digest of everything but the seed that decides the result."""

    @property
    def source(self) -> str:
        """The algorithm as `fit` takes it."""
        return _source(self.home, self.algorithm)

    @property
    def method(self) -> str:
        values = {name: json.dumps(value).replace(" ", "").strip('"') for name, value in self.varied.items()}
        return " ".join([self.algorithm, *(f"{name}={value}" for name, value in values.items())])

    @property
    def name(self) -> str:
        """The name of the run's folder, which stays the same as the sweep grows."""
        identity = _digest([self.demos, self.episodes, self.options])[:6]
        return re.sub(
            r"[^\w.-]+",
            "_",
            f"{self.algorithm}-{Path(self.demos).stem[:40]}-{self.episodes}-{identity}-seed{self.seed}",
        )

    @property
    def fit_options(self) -> dict[str, Any]:
        """The options for `fit`, with the files that they name resolved beside the sweep's file."""
        fields = find_algorithm(self.source).options.model_fields
        inputs = [name for name in self.options if name in fields and is_input(fields[name])]
        return (
            self.options
            | {name: _beside(self.home, self.options[name]) for name in inputs}
            | {"seed": self.seed}
        )

    def checked(self, demos: Demos) -> "Job":
        if self.episodes > len(demos):
            raise IrlkitError(f"It holds {len(demos):,} episodes, not {self.episodes:,}.")
        check_fit(self.source, demos[: self.episodes], self.env, self.fit_options)
        return replace(self, inputs=self.digest(demos))

    def digest(self, demos: Demos) -> str:
        """Digest what decides the result, as it is now. The episodes past `episodes` count, as they are held out."""
        options = find_algorithm(self.source).options.checked(self.fit_options | {"seed": 0})
        settings = [
            installed_versions()["irlkit"],
            options.model_dump(mode="json"),
            self.env,
            self.eval_episodes,
            self.success,
            self.measures,
        ]
        code = self.source if ":" in self.algorithm else None  # A folder called bc is no input of bc.
        contents = [code, self.env, options.inputs(), demos, self.success, *self.measures]
        return _digest([*settings, demos.schema.to_json(), digest_of(contents)])


def _source(home: Path, algorithm: str) -> str:
    return _beside(home, algorithm) if ":" in algorithm else algorithm


def _beside(home: Path, value: Any) -> Any:
    """Resolve a value that names a file, or an object in a file, against the folder of the sweep's file."""
    path = input_path(value, home) if isinstance(value, str) else None
    # A module keeps its name.
    return str(home / value) if path and str(home / value).startswith(str(path)) else value


def jobs_of(source: PathLike | Mapping[str, object]) -> list[Job]:
    home = Path.cwd() if isinstance(source, Mapping) else Path(source).resolve().parent
    sweep = SweepFile.checked(source if isinstance(source, Mapping) else read_toml(source))
    search_also(home)
    success, measures = _beside(home, sweep.success), tuple(_beside(home, each) for each in sweep.measures)
    named_measures(measures, success)
    grids = _grids_of(sweep, home)
    seeds, files = list(dict.fromkeys(sweep.seeds)), list(dict.fromkeys(sweep.demos))
    count = (
        len(files)
        * len(seeds)
        * max(len(set(sweep.episodes)), 1)
        * sum(math.prod(map(len, each.values())) for each in grids.values())
    )
    if count > MAX_RUNS:
        raise IrlkitError(f"That is {count:,} runs, and a sweep takes {MAX_RUNS:,}. Split it.")
    jobs: dict[str, Job] = {}
    problems: list[str] = []
    for file in files:
        demos = load_demos(home / file)
        env = sweep.env.get(file) if isinstance(sweep.env, dict) else sweep.env
        for algorithm, episodes in product(grids, sweep.episodes or [len(demos)]):
            for options, varied in _points_of(grids[algorithm]):
                job = Job(
                    algorithm,
                    file,
                    episodes,
                    env,
                    options,
                    varied,
                    sweep.eval_episodes,
                    home,
                    success,
                    measures,
                )
                try:
                    job = job.checked(demos)
                except IrlkitError as error:
                    advice = re.sub(r"add --env (\S+)\.$", r'add env = "\1" to the sweep.', error.args[0])
                    problems.append(f"- {job.method} on {file}: {advice}")
                jobs |= {each.name: each for each in (replace(job, seed=seed) for seed in seeds)}
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - _MAX_PROBLEMS:,} more."] * (len(problems) > _MAX_PROBLEMS)
        raise IrlkitError(
            "\n".join(["Nothing was run, since these runs would fail:", *problems[:_MAX_PROBLEMS], *more])
        )
    return list(jobs.values())


def _grids_of(sweep: SweepFile, home: Path) -> dict[str, dict[str, list[Any]]]:
    """For each algorithm, the values of each option. Those of a table are named like solver_options.epochs."""
    for name in sweep.options.keys() - set(sweep.algorithms):
        find_algorithm(_source(home, name))
    for name in set(sweep.env) - set(sweep.demos) if isinstance(sweep.env, dict) else ():
        raise unknown("demonstrations file", name, sweep.demos)
    return {
        name: dict(_values_of(_source(home, name), sweep.options.get(name, {}))) for name in sweep.algorithms
    }


def _values_of(
    algorithm: str, options: Mapping[str, Any], table: str = ""
) -> Iterator[tuple[str, list[Any]]]:
    fields = find_algorithm(algorithm).options.model_fields
    for given, value in options.items():
        name = given.replace("-", "_")
        if not table and name == "seed":
            raise IrlkitError("Give the seeds as `seeds = [0, 1, 2]`, and not as an option.")
        if isinstance(value, dict) and not table:
            yield from _values_of(algorithm, value, f"{name}.")
            continue
        takes_a_list = name == "hidden" or (
            not table and name in fields and get_origin(fields[name].annotation) is tuple
        )
        is_grid = isinstance(value, list) and (
            not takes_a_list or (bool(value) and isinstance(value[0], list))
        )
        if is_grid and not value:
            raise IrlkitError(f"The option {given} of {algorithm} has an empty list of values.")
        yield table + name, value if is_grid else [value]


def _points_of(grid: dict[str, list[Any]]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the options at each point of the grid, and the subset of them that varies."""
    for values in product(*grid.values()):
        flat, options = dict(zip(grid, values, strict=True)), dict[str, Any]()
        for name, value in flat.items():
            table, _, key = name.rpartition(".")
            (options.setdefault(table, {}) if table else options)[key] = value
        yield options, {name: value for name, value in flat.items() if len(grid[name]) > 1}


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
