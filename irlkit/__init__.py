"""Imitation learning and inverse reinforcement learning."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from irlkit.envs import worlds
from irlkit.errors import IrlkitError, IrlkitWarning

if TYPE_CHECKING:
    from irlkit.api.exchange import export_demos as export_demos
    from irlkit.api.exchange import import_demos as import_demos
    from irlkit.api.fit import fit as fit
    from irlkit.api.record import record as record
    from irlkit.api.recorder import Recorder as Recorder
    from irlkit.api.replan import replan as replan
    from irlkit.api.train import train as train
    from irlkit.api.what_if import what_if as what_if
    from irlkit.comparing import compare as compare
    from irlkit.data.batch import Batch as Batch
    from irlkit.data.demos import Demos as Demos
    from irlkit.data.episode import Episode as Episode
    from irlkit.data.schema import Schema as Schema
    from irlkit.data.store import load_demos as load_demos
    from irlkit.envs.mdp import TabularMDP as TabularMDP
    from irlkit.envs.task import Task as Task
    from irlkit.evaluation.distances import reward_distance as reward_distance
    from irlkit.evaluation.distances import reward_distances as reward_distances
    from irlkit.evaluation.fitted_q import estimate_return as estimate_return
    from irlkit.evaluation.judging import judge as judge
    from irlkit.evaluation.regret import regret as regret
    from irlkit.evaluation.replay import replay as replay
    from irlkit.evaluation.returns import evaluate as evaluate
    from irlkit.models.network_options import NetworkOptions as NetworkOptions
    from irlkit.models.neural_policy import NeuralPolicy as NeuralPolicy
    from irlkit.models.neural_policy import PolicyNetwork as PolicyNetwork
    from irlkit.models.policy import Policy as Policy
    from irlkit.models.reward import Reward as Reward
    from irlkit.reporting.page import report as report
    from irlkit.rl import make_learner as make_learner
    from irlkit.rl.collector import Collector as Collector
    from irlkit.runs.comparison import compare_runs as compare_runs
    from irlkit.runs.exports import export_policy as export_policy
    from irlkit.runs.run import Run as Run
    from irlkit.runs.run import load_run as load_run
    from irlkit.sweeping import sweep as sweep
    from irlkit.training.algorithm import Algorithm as Algorithm
    from irlkit.training.algorithm import FitOptions as FitOptions
    from irlkit.training.algorithm import Problem as Problem
    from irlkit.training.algorithm import Result as Result

__version__ = version("irlkit")

worlds.register()

# Each is imported on first use, so that looking at a file does not wait for torch.
_HOMES = {
    "Algorithm": "training.algorithm",
    "Batch": "data.batch",
    "Collector": "rl.collector",
    "Demos": "data.demos",
    "Episode": "data.episode",
    "FitOptions": "training.algorithm",
    "NetworkOptions": "models.network_options",
    "NeuralPolicy": "models.neural_policy",
    "Policy": "models.policy",
    "PolicyNetwork": "models.neural_policy",
    "Problem": "training.algorithm",
    "Recorder": "api.recorder",
    "Result": "training.algorithm",
    "Reward": "models.reward",
    "Run": "runs.run",
    "Schema": "data.schema",
    "TabularMDP": "envs.mdp",
    "Task": "envs.task",
    "compare": "comparing",
    "compare_runs": "runs.comparison",
    "estimate_return": "evaluation.fitted_q",
    "evaluate": "evaluation.returns",
    "export_demos": "api.exchange",
    "export_policy": "runs.exports",
    "fit": "api.fit",
    "import_demos": "api.exchange",
    "judge": "evaluation.judging",
    "load_demos": "data.store",
    "load_run": "runs.run",
    "make_learner": "rl",
    "record": "api.record",
    "regret": "evaluation.regret",
    "replan": "api.replan",
    "replay": "evaluation.replay",
    "report": "reporting.page",
    "reward_distance": "evaluation.distances",
    "reward_distances": "evaluation.distances",
    "sweep": "sweeping",
    "train": "api.train",
    "what_if": "api.what_if",
}

__all__ = ["IrlkitError", "IrlkitWarning"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("planning", "plots"):
        return import_module(f"irlkit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'irlkit' has no attribute {name!r}")
    return getattr(import_module(f"irlkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
