"""Run: a policy or a reward or both, and how they came about."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import pandas as pd
from safetensors import SafetensorError

from irlkit.data.availability import flag_labels
from irlkit.data.dataframe import scalar_columns
from irlkit.data.demos import Demos
from irlkit.data.journal import save_demos
from irlkit.data.labels import with_action_labels
from irlkit.data.schema import Schema
from irlkit.data.store import as_demos, load_demos
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.predicting import NewRows
from irlkit.errors import IrlkitError
from irlkit.files import RUN, PathLike, claim_output, replacing
from irlkit.models.stored import Storable, network_factory
from irlkit.runs import checkpoint, estimates
from irlkit.runs.contents import RunContents
from irlkit.runs.display import as_html
from irlkit.runs.manifest import FILE, read_manifest
from irlkit.runs.probabilities import probabilities_of_rows, step_log_probs
from irlkit.runs.types import Types
from irlkit.stateful import State

UserCode = str | Callable[..., Any] | None
AGGREGATED = "aggregated.h5"
_COMMAND_OPTIONS: ContextVar[Mapping[str, Any]] = ContextVar("command options")
_ROLES = ("policy", "reward", "model")

# A run's file chooses among these, and can name no other code.
_KINDS = {
    "neural": "irlkit.models.neural_policy:NeuralPolicy",
    "policy-value": "irlkit.models.policy_value:PolicyWithValue",
    "table": "irlkit.tabular.policy:TabularPolicy",
    "chunks": "irlkit.models.chunks:ChunkedPolicy",
    "mixture": "irlkit.models.mixture_policy:MixturePolicy",
    "mixed-policy": "irlkit.runs.mixed:MixedPolicy",
    "mixed-reward": "irlkit.runs.mixed:MixedReward",
    "polynomial-policy": "irlkit.models.continuous:PolynomialPolicy",
    "formula-reward": "irlkit.models.continuous:FormulaReward",
    "linear-reward": "irlkit.models.linear_reward:LinearReward",
    "neural-reward": "irlkit.models.neural_reward:NeuralReward",
    "ensemble-reward": "irlkit.models.preference_reward:EnsembleReward",
    "linear-preference-reward": "irlkit.models.preference_reward:LinearPreferenceReward",
    "mdp": "irlkit.tabular.fitted_model:FittedModel",
    "row-policy": "irlkit.rows.reward:RowPolicy",
    "row-reward": "irlkit.rows.reward:LinearRowReward",
    "anchored-reward": "irlkit.rows.reward:AnchoredReward",
    "attribute-policy": "irlkit.tabular.attributes:AttributePolicy",
    "attribute-reward": "irlkit.tabular.attributes:AttributeReward",
    "routes": "irlkit.tabular.routes:RoutePolicy",
    "tabular-reward": "irlkit.tabular.reward:TabularReward",
}


@dataclass(frozen=True, eq=False, repr=False)
class Run(RunContents):
    """What `fit`, `train` and `load_run` return."""

    @property
    def types(self) -> Types[Self]:
        """Of maxent with `types`: their shares, weights and switches, each episode's type, and each type as a run."""
        return Types(self)

    @property
    def covariance(self) -> pd.DataFrame:
        """The sandwich covariance of a linear reward's weights, feature by feature."""
        return self.covariance_of("sandwich")

    def covariance_of(self, errors: str) -> pd.DataFrame:
        """The covariance of a kind: sandwich, hessian or opg. It is NaN for weights that are not identified."""
        return estimates.covariance(estimates.linear_form(self), errors)

    @property
    def aic(self) -> float:
        return estimates.information_criteria(self)["AIC"]

    @property
    def bic(self) -> float:
        return estimates.information_criteria(self)["BIC"]

    def estimate(self, functions: estimates.Functions, errors: str = "sandwich") -> pd.DataFrame:
        """Estimate functions of the weights, with standard errors and 95% intervals by the delta method.

        Args:
            functions: Arithmetic on the features' names, like "60 * time / cost", or a function of the Series of
                weights; or several, as a list or by name.
            errors: sandwich, hessian or opg.
        """
        return estimates.estimate(estimates.linear_form(self), functions, errors)

    def wald_test(self, hypotheses: str | Sequence[str], errors: str = "sandwich") -> pd.Series:
        """Test equations in the weights jointly, like "time = 2 * cost, comfort = 0"."""
        return estimates.wald_test(estimates.linear_form(self), hypotheses, errors)

    def likelihood_ratio_test(self, other: "Run | PathLike") -> pd.Series:
        """Test this run against another on the same demonstrations. One must be a special case of the other."""
        return estimates.likelihood_ratio_test(self, as_run(other))

    def log_likelihood(self, demos: Demos | PathLike) -> float:
        """Return the mean log-probability of the actions in any demonstrations, in nats a decision."""
        return float(step_log_probs(self, as_demos(demos)).mean())

    def predict(
        self, table: pd.DataFrame | PathLike, *, probabilities: bool = False, **options: object
    ) -> pd.DataFrame:
        """Return the likeliest action for each row of a table, in the demonstrations' own names and labels.

        Args:
            table: A DataFrame, whose index the answers keep, or a file, whose id columns become their index.
            probabilities: Return each action's probability instead, in a column under its label.
            options: The flags of `irlkit predict --help`, with underscores.
        """
        policy = self.require_policy()
        rows = NewRows(table, self.schema, ImportOptions.checked(options))
        if probabilities:
            values = probabilities_of_rows(self, rows)
            labels = with_action_labels(self.schema, flag_labels(self.schema.action_space)).tolist()
            return rows.answers(dict(zip(labels, values.T, strict=True)))
        actions = rows.actions(policy.decide, policy.has_memory)
        columns = scalar_columns(self.schema.action_space, actions)
        named = zip(self.schema.action_columns, columns, strict=True)
        return rows.answers({name: with_action_labels(self.schema, column) for name, column in named})

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the folder, whole or not at all. `force` replaces a run that is already there."""
        source = self.demos.file if isinstance(self.demos, Demos) else self.demos
        with claim_output(path, RUN, force=force, reads=[source]):
            self.write(Path(path), None)

    def write(self, path: Path, state: State | None) -> None:
        """Write a folder that the caller has claimed. `state` is what a fit needs in order to be resumed."""
        roles: Collection[str] = _ROLES
        with suppress(IrlkitError):
            roles = read_manifest(path).models
        # Weights that are not the old run's are the user's.
        foreign = {f"{role}.safetensors" for role in _ROLES if role not in roles}
        with replacing(path, ours=[name for name in RUN.names if name not in foreign]) as draft:
            draft.mkdir()
            if self.aggregated is not None:
                save_demos(self.aggregated, draft / AGGREGATED)
            for name, content in self._files(path, state).items():
                (draft / name).write_bytes(content)

    def update(self, folder: Path, state: State | None) -> None:
        """Bring an earlier save of the same fit up to date, a file at a time, so that the folder always opens."""
        if self.aggregated is not None:
            save_demos(self.aggregated, folder / AGGREGATED, force=True)
        for name, content in self._files(folder, state).items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)

    def _files(self, folder: Path, state: State | None) -> dict[str, bytes]:
        files, models = {} if state is None else {checkpoint.FILE: checkpoint.pack(state)}, {}
        for role, model in ((role, getattr(self, role)) for role in _ROLES):
            if model is not None:
                if not isinstance(model, Storable) or model.kind not in _KINDS:
                    raise IrlkitError(
                        f"A run stores no code, so it cannot hold a {type(model).__name__} as its {role}. "
                        "Return one of irlkit's, such as a NeuralPolicy around your own network, or leave `out` out."
                    )
                spec, arrays = model.describe()
                models[role] = {"kind": model.kind, **spec}
                files[f"{role}.safetensors"] = checkpoint.as_bytes(arrays)
        source = self.demos.file if isinstance(self.demos, Demos) else self.demos
        file = None
        if source and source.anchor == folder.resolve().anchor:
            file = Path(os.path.relpath(source, folder.resolve())).as_posix()
        record = self.manifest.demos and self.manifest.demos.model_copy(update={"file": file})
        manifest = self.manifest.model_copy(update={"models": models, "demos": record})
        return files | {
            "metrics.csv": self.metrics.to_csv(index=False).encode(),
            FILE: manifest.model_dump_json(indent=1).encode(),
        }

    def _repr_html_(self) -> str:
        return as_html(self)

    def __repr__(self) -> str:
        return f"<Run: {self.algorithm}, {self.env or 'no environment'}>"


def load_run(path: PathLike, *, network: UserCode = None, reward_network: UserCode = None) -> Run:
    """Open a run's folder.

    Args:
        path: The folder.
        network: The function that the run was fitted with as `network`, if any. A run stores only the weights.
        reward_network: The same for `reward_network`.
    """
    code = {"policy": ("network", network), "reward": ("reward_network", reward_network)}
    folder = Path(path)
    manifest = read_manifest(folder)
    specs = {
        role: _with_code(folder, spec, *code[role]) if role in code and "network" in spec else spec
        for role, spec in manifest.models.items()
    }
    try:
        schema = Schema.from_json(manifest.data)
        models = {role: _restore(folder, role, spec, schema) for role, spec in specs.items()}
        metrics = _read_metrics(folder / "metrics.csv")
        aggregated = load_demos(folder / AGGREGATED) if (folder / AGGREGATED).exists() else None
        file = (folder / manifest.demos.file).resolve() if manifest.demos and manifest.demos.file else None
        policy, reward, model = (models.get(role) for role in _ROLES)
        if policy is None and reward is None:
            raise ValueError("it holds neither a policy nor a reward")
        return Run(manifest, schema, policy, reward, metrics, aggregated, model, file)
    except (OSError, SafetensorError, LookupError, ValueError, TypeError, RuntimeError) as error:
        has_code = specs != manifest.models
        cause = (
            "was not fitted with this same network, or is damaged" if has_code else "is incomplete or damaged"
        )
        raise IrlkitError(f"The run {folder} {cause}: {error}") from error


@contextmanager
def with_networks(options: Mapping[str, object]) -> Iterator[None]:
    """Let every run that is opened meanwhile use the `network` and `reward_network` of a command's options."""
    token = _COMMAND_OPTIONS.set(options)
    try:
        yield
    finally:
        _COMMAND_OPTIONS.reset(token)


def _with_code(folder: Path, spec: dict[str, Any], option: str, given: UserCode) -> dict[str, Any]:
    if (given := given or _COMMAND_OPTIONS.get({}).get(option)) is None:
        name = f"{spec['network']!s:.40}"
        raise IrlkitError(
            f"{folder} was fitted with your own network, {name!r}, and a run stores no code. Give it again "
            f"with --{option.replace('_', '-')}, as file.py:function or, to irlkit.load_run, as the function itself."
        )
    return spec | {"network": network_factory(given)}


def _read_metrics(path: Path) -> pd.DataFrame:
    return pd.read_csv(path) if path.read_bytes().strip() else pd.DataFrame()


def _restore(folder: Path, role: str, spec: dict[str, Any], schema: Schema) -> Any:
    if role not in _ROLES or spec["kind"] not in _KINDS:
        raise ValueError(f"this irlkit knows no {role} of the kind {spec['kind']!r}")
    return resolve_name(_KINDS[spec["kind"]]).restore(
        schema, spec, checkpoint.read_arrays(folder / f"{role}.safetensors")
    )


def as_run(run: Run | PathLike) -> Run:
    return run if isinstance(run, Run) else load_run(run)
