"""Rewards that know nothing. Whatever they achieve is no credit to a recovered one."""

import copy
from dataclasses import replace

import numpy as np

from irlkit.data.transitions import Transitions
from irlkit.models.features import Features
from irlkit.models.linear_reward import LinearReward
from irlkit.models.networks import linear_layers, seeded
from irlkit.models.neural_reward import NeuralReward, RewardNetwork
from irlkit.models.reward import ConstantReward, Reward
from irlkit.models.reward_forms import LinearForm, NetworkForm
from irlkit.tabular.reward import TabularReward

_HIDDEN = (64, 64)


def constants(like: Reward) -> list[Reward]:
    """A bonus for each step, and a cost. A check takes whichever does better."""
    return [ConstantReward(like.observation_space, like.action_space, value) for value in (1.0, -1.0)]


def untrained(
    like: Reward,
    rng: np.random.Generator,
    features: Features | None = None,
    sample: Transitions | None = None,
) -> Reward:
    """Of the same form, with random weights. For a function, a network standardised by `sample` stands in."""
    if own := like.untrained(rng):
        return own
    if isinstance(like, TabularReward):
        return _untrained_table(like, rng, features)
    if isinstance(like, LinearReward):
        weights = rng.standard_normal(len(like.form.names)) / like.features.units
        return LinearReward(like.features, LinearForm(like.form.names, weights))
    with seeded(int(rng.integers(2**31))):
        if isinstance(like, NeuralReward):
            network = copy.deepcopy(like.network)
            network.absorbs.fill_(False)
            network.offset.zero_()
            for layer in linear_layers(network.body):
                layer.reset_parameters()
        else:
            reads_actions = "a" in like.reads and (sample is None or sample.demos.has_actions)
            network = RewardNetwork(
                like.observation_space, like.action_space, "s,a" if reads_actions else "s", _HIDDEN
            )
            if sample is not None:
                network.adapt(sample.obs, sample.clipped_acts)
    return NeuralReward(network, 0.0, is_signal=False)


def _untrained_table(like: TabularReward, rng: np.random.Generator, features: Features | None) -> Reward:
    form = like.form
    if features is None:
        return TabularReward(like.index, form, rng.standard_normal(like.table.shape))
    if isinstance(form, NetworkForm):
        form = replace(form, parameters=form.random_parameters(len(features), form.hidden, rng))
    else:
        form = LinearForm(form.names, rng.standard_normal(len(features)) / features.scale)
    return TabularReward.over(features, like.index, form)
