"""The policy and the reward of a run with several types, each of which has a policy and a reward of its own."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, category_ranges, take
from irlkit.models.latent import LatentTypes
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.models.reward_forms import HasLinearForm, LinearForm
from irlkit.models.stored import Arrays, Spec, nested, part
from irlkit.rows.reward import LinearRowReward, RowPolicy
from irlkit.tabular.policy import TabularPolicy, choose
from irlkit.tabular.reward import TabularReward
from irlkit.tabular.routes import RoutePolicy

TypePolicy = TabularPolicy | RowPolicy | RoutePolicy
TypeReward = TabularReward | LinearRowReward


class MixedPolicy(Policy):
    """Draws a type, and acts as it would. Deterministically, it takes the action that is likeliest over the types."""

    kind: ClassVar[str] = "mixed-policy"
    is_soft = True

    def __init__(self, members: Sequence[TypePolicy], latent: LatentTypes, shares: np.ndarray) -> None:
        super().__init__(members[0].observation_space, members[0].action_space)
        self.members, self.latent, self.shares = list(members), latent, shares
        self.needs_masks = members[0].needs_masks

    def seed(self, seed: int) -> None:
        super().seed(seed)
        for member in self.members:
            member.rng = self.rng

    def action_probabilities(self, obs: Leaves, time: np.ndarray | None = None) -> np.ndarray:
        """Return the (N, A) probabilities of the actions, for a decision-maker of unknown type."""
        return np.tensordot(
            self.shares, [member.action_probabilities(obs, time) for member in self.members], 1
        )

    def act(self, obs: Leaves, state: Any, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, Any]:
        """The state is each episode's type and time."""
        types, time = (np.where(starts, 0, each) for each in state or (0, 0))
        if deterministic:
            actions = self.action_probabilities(obs, time).argmax(1) + category_ranges(self.action_space)[0]
            has_clock = self.members[0].act(take(obs, slice(1)), None, np.ones(1, bool), True)[1] is not None
            return {"": actions}, (types, time + 1) if has_clock else None
        switches = np.eye(len(self.members)) if self.latent.switches is None else self.latent.switches
        types = choose(np.where(starts[:, None], self.latent.initial, switches[types]), self.rng)
        actions = np.choose(types, [member.act(obs, time, starts, False)[0][""] for member in self.members])
        return {"": actions}, (types, time + 1)

    def describe(self) -> tuple[Spec, Arrays]:
        spec, arrays = _describe_all(self.members)
        switches = {} if self.latent.switches is None else {"switches": self.latent.switches}
        return spec, arrays | switches | {"initial": self.latent.initial, "shares": self.shares}

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        members = _restore_all((TabularPolicy, RowPolicy, RoutePolicy), schema, spec, arrays)
        return cls(members, LatentTypes(arrays["initial"], arrays.get("switches")), arrays["shares"])


class MixedReward(HasLinearForm, Reward):
    """The types' rewards, averaged by their shares. `form` holds every type's weights, and their joint covariance."""

    kind: ClassVar[str] = "mixed-reward"

    def __init__(self, members: Sequence[TypeReward], shares: np.ndarray, form: LinearForm) -> None:
        super().__init__(members[0].observation_space, members[0].action_space, members[0].reads)
        self.members, self.shares, self.form = list(members), shares, form

    def evaluate(self, observations: Leaves, actions: Leaves, next_observations: Leaves) -> np.ndarray:
        return self.shares @ [
            each.evaluate(observations, actions, next_observations) for each in self.members
        ]

    def on_ending(self, final_observations: Leaves) -> np.ndarray:
        return self.shares @ [each.on_ending(final_observations) for each in self.members]

    def describe(self) -> tuple[Spec, Arrays]:
        (spec, arrays), (form, form_arrays) = _describe_all(self.members), self.form.describe()
        return spec | {"form": form}, arrays | nested("form", form_arrays) | {"shares": self.shares}

    @classmethod
    def restore(cls, schema: Schema, spec: Spec, arrays: Arrays) -> Self:
        members = _restore_all((TabularReward, LinearRowReward), schema, spec, arrays)
        return cls(members, arrays["shares"], LinearForm.restore(spec["form"], part("form", arrays)))


def _describe_all(members: Sequence[TypePolicy | TypeReward]) -> tuple[Spec, Arrays]:
    specs = []
    arrays: Arrays = {}
    for number, member in enumerate(members):
        spec, own = member.describe()
        specs.append({"kind": member.kind, **spec})
        arrays |= nested(str(number), own)
    return {"members": specs}, arrays


def _restore_all(classes: Sequence[Any], schema: Schema, spec: Spec, arrays: Arrays) -> list[Any]:
    kinds = {each.kind: each for each in classes}
    return [
        kinds[each["kind"]].restore(schema, each, part(str(number), arrays))
        for number, each in enumerate(spec["members"])
    ]
