"""Rewards that are learned from comparisons: an ensemble of networks, or a linear form."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from irlkit.data.comparisons import Comparisons
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, clipped, leaves, row_count, take
from irlkit.envs.env_table import DEFAULT_DISCOUNT
from irlkit.models.encoder import Encoder, UserNetwork, as_tensors
from irlkit.models.linear_reward import LinearReward, ObservationFeatures
from irlkit.models.networks import mlp, seeded, spread, weights_of, with_weights
from irlkit.models.neural_reward import input_space
from irlkit.models.reward import Reads, Reward
from irlkit.models.reward_forms import LinearForm
from irlkit.models.stored import Arrays, Spec, nested, part

_DRAWS = 8
_TRUSTED_BEYOND = 0.5
"""How far an input may leave its range among the compared steps, as a share of that range."""
AS_THE_FINAL_STATE = np.array([np.inf, 0.0])


class PreferenceReward(Reward):
    idle_actions: Leaves
    """A few demonstrated actions, for the steps that are spent in a final state."""
    comparisons: Comparisons | None
    """Those that it was fitted to and that are of its run's demonstrations, so that it can be judged on others."""
    ending = AS_THE_FINAL_STATE
    """A cap and a bonus. A step in a final state gets min(that state's reward, cap) + bonus."""

    def on_ending(self, final_observations: Leaves) -> np.ndarray:
        return self.ending_values(final_observations, DEFAULT_DISCOUNT)

    def ending_values(
        self, final_observations: Leaves, discount: float, obs: Leaves | None = None
    ) -> np.ndarray:
        """An episode that terminates is taken to stay in its final state for ever.

        Comparisons leave a reward's level open. If an ending were worth 0, that level would decide whether to end.
        """
        cap, bonus = self.ending
        return (np.minimum(self.staying_in(final_observations), cap) + bonus) / (1 - discount)

    def staying_in(self, final_observations: Leaves) -> np.ndarray:
        """Return the reward of a step that stays in each state."""
        actions, count = self.idle_actions, row_count(final_observations)
        rewards = [
            self.evaluate(final_observations, take(actions, np.full(count, row)), final_observations)
            for row in range(row_count(actions))
        ]
        return np.mean(rewards, 0)

    @abstractmethod
    def variants(self, obs: Leaves, actions: Leaves, next_obs: Leaves) -> np.ndarray:
        """Return the (N, M) rewards by M variants that fit the comparisons about equally well."""

    def _with_shared(self, spec: Spec, arrays: Arrays) -> tuple[Spec, Arrays]:
        arrays |= nested("idle_actions", self.idle_actions) | {"ending": self.ending}
        arrays |= nested("comparisons", vars(self.comparisons)) if self.comparisons else {}
        return spec, arrays

    def _restore_shared(self, arrays: Arrays) -> Self:
        stored = part("comparisons", arrays)
        self.idle_actions = part("idle_actions", arrays)
        self.comparisons = Comparisons(**stored) if stored else None
        self.ending = arrays.get("ending", AS_THE_FINAL_STATE).reshape(2)
        return self


class RewardEnsemble(nn.Module):
    """Networks over the same standardised inputs."""

    mean: Tensor
    scale: Tensor
    """Of each member's output on the compared steps. Comparisons fix neither."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        reads: Reads,
        hidden: Sequence[int],
        size: int,
        user_network: Any = None,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.reads, self.hidden, self.user_network = reads, tuple(hidden), user_network
        self._space = input_space(observation_space, action_space, reads)
        # Convolutions stay random, since a few hundred answers would only teach them to memorise the pictures.
        self.encoder = Encoder(self._space).requires_grad_(False)
        self.members = nn.ModuleList(self._new_member() for _ in range(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def adapt(self, obs: Leaves, actions: Leaves, next_obs: Leaves) -> None:
        """Standardise the inputs by a sample."""
        self.encoder.adapt_untrained(self._tensors(obs, actions, next_obs))

    def inputs(self, obs: Leaves, actions: Leaves, next_obs: Leaves) -> Tensor:
        tensors = self._tensors(obs, actions, next_obs)
        return self.encoder.standardise(tensors) if self.user_network else self.encoder(tensors)

    def forward(self, inputs: Tensor) -> Tensor:
        """Each member's standardised rewards, as (N, members)."""
        return (torch.cat([member(inputs) for member in self.members], 1) - self.mean) / self.scale

    @torch.no_grad()
    def standardise_outputs(self, inputs: Tensor) -> None:
        self.mean, self.scale = spread(torch.cat([member(inputs) for member in self.members], 1))

    def reinitialise(self) -> None:
        self.members = nn.ModuleList(self._new_member() for _ in self.members)

    def _new_member(self) -> nn.Sequential:
        if own := UserNetwork.of(self.user_network, self._space):
            return nn.Sequential(own, mlp(own.size, self.hidden, 1, "silu"))
        return nn.Sequential(mlp(self.encoder.size, self.hidden, 1, "silu"))

    def _tensors(self, obs: Leaves, actions: Leaves, next_obs: Leaves) -> dict[str, Tensor]:
        parts = {"obs": obs, "next_obs": next_obs}
        if "a" in self.reads:
            parts["action"] = clipped(self.action_space, actions)
        arrays = [parts[name][path] for name, space in self._space.items() for path in leaves(space)]
        return as_tensors(dict(zip(self.encoder.paths, arrays, strict=True)), self.mean.device)


class EnsembleReward(PreferenceReward):
    """The mean of the members' standardised outputs, less a penalty far from the compared steps.

    The networks are arbitrary there, and a solver would exploit them.
    """

    kind: ClassVar[str] = "ensemble-reward"

    def __init__(
        self,
        ensemble: RewardEnsemble,
        compared: Tensor | None,
        idle_actions: Leaves,
        comparisons: Comparisons | None,
    ) -> None:
        """`compared` holds the least and the greatest of each input, over the compared steps."""
        super().__init__(ensemble.observation_space, ensemble.action_space, ensemble.reads)
        self.ensemble, self.compared = ensemble, compared
        self.idle_actions, self.comparisons = idle_actions, comparisons

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        return self.variants(observations, actions, next_observations).mean(1)

    @torch.no_grad()
    def variants(self, obs: Leaves, actions: Leaves, next_obs: Leaves) -> np.ndarray:
        for path, leaf in leaves(self.observation_space).items():
            if not isinstance(leaf, Box):
                check_values(leaf, obs[path], "observations")
        inputs = trusted = self.ensemble.inputs(obs, actions, next_obs)
        if self.compared is not None:
            low, high = self.compared
            margin = _TRUSTED_BEYOND * (high - low).clamp(min=1)
            trusted = inputs.clamp(low - margin, high + margin)
        return (
            (self.ensemble(trusted) - (inputs - trusted).abs().amax(1, keepdim=True)).double().cpu().numpy()
        )

    def untrained(self, rng: np.random.Generator) -> Self:
        control = type(self)(copy.deepcopy(self.ensemble), None, self.idle_actions, self.comparisons)
        with seeded(int(rng.integers(2**31))):
            control.ensemble.reinitialise()
        return control

    def describe(self) -> tuple[Spec, Arrays]:
        ensemble = self.ensemble
        spec: Spec = {"reads": self.reads, "hidden": ensemble.hidden, "members": len(ensemble.members)}
        if ensemble.user_network:
            spec["network"] = ensemble.get_submodule("members.0.0").name
        arrays = nested("ensemble", weights_of(ensemble))
        return self._with_shared(
            spec, arrays if self.compared is None else arrays | {"compared": self.compared.numpy()}
        )

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        form = (schema.observation_space, schema.action_space, spec["reads"])
        weights = part("ensemble", arrays)
        if spec["members"] != len(weights["mean"]) or spec["members"] > len(weights):
            raise ValueError("its ensemble has another size than its weights")
        own = UserNetwork.restored(spec, input_space(*form))

        def build() -> RewardEnsemble:
            return RewardEnsemble(*form, spec["hidden"], spec["members"], own and own.make)

        if own:  # The user's module may hold more than its weights, so it is initialised as usual.
            with seeded(0):
                ensemble = build()
            ensemble.load_state_dict(as_tensors(weights))
        else:
            ensemble = with_weights(build, weights)
        compared = torch.tensor(arrays["compared"]) if "compared" in arrays else None
        return cls(ensemble, compared, {}, None)._restore_shared(arrays)


class LinearPreferenceReward(PreferenceReward, LinearReward):
    kind: ClassVar[str] = "linear-preference-reward"

    def __init__(
        self,
        features: ObservationFeatures,
        form: LinearForm,
        idle_actions: Leaves,
        comparisons: Comparisons | None,
    ) -> None:
        super().__init__(features, form)
        self.idle_actions, self.comparisons = idle_actions, comparisons

    def variants(self, obs: Leaves, actions: Leaves, next_obs: Leaves) -> np.ndarray:
        """Draws from the weights' sampling distribution."""
        form, rng = self.form, np.random.default_rng(0)
        weights = rng.multivariate_normal(
            form.weights, form.covariance("hessian"), _DRAWS, check_valid="ignore"
        )
        return self.features(obs, actions) @ weights.T

    def with_features(self, function: Any) -> Self:
        reward = type(self)(
            self.features.with_function(function), self.form, self.idle_actions, self.comparisons
        )
        reward.ending = self.ending
        return reward

    def untrained(self, rng: np.random.Generator) -> Self:
        return type(self)(
            self.features, self.form.untrained(rng, self.features.units), self.idle_actions, None
        )

    def describe(self) -> tuple[Spec, Arrays]:
        return self._with_shared(*super().describe())

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        linear = LinearReward.restore(schema, spec, arrays)
        return cls(linear.features, linear.form, {}, None)._restore_shared(arrays)
