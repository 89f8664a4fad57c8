"""Several rewards at once, by expectation–maximisation.

Each episode has one of K types, and each type is soft-optimal for its own weights:

    maximise  Σ_episodes log Σ_k ρ_k Π_t π_k(a_t | s_t).

With switching, the type is a Markov chain within the episode, and plans as if it would last. The E-step gives each
step's posterior over the types. The M-step refits each reward to the choices, weighted by that posterior.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from irlkit.algorithms.likelihood.causal import Choices, Derivatives
from irlkit.algorithms.likelihood.inference import independent_units, infer, is_separated
from irlkit.algorithms.likelihood.options import Options
from irlkit.algorithms.likelihood.type_fits import TypeFit, TypeFitter
from irlkit.errors import IrlkitError
from irlkit.models.features import Features
from irlkit.models.latent import LatentTypes, Posterior
from irlkit.models.reward_forms import LinearForm
from irlkit.progress import Advance, Diagnostics, Metrics
from irlkit.runs.mixed import MixedPolicy, MixedReward
from irlkit.training.algorithm import Result

_MAX_TYPES = 6
_START_ITERATIONS, _MAX_ITERATIONS = 10, 300
_SEGMENT = 20
"""With switching, a first guess gives this many consecutive steps the same type."""
_MAX_PARAMETERS = 100
"""For standard errors, each of which takes an E-step."""


@dataclass(frozen=True, eq=False)
class Mixture:
    latent: LatentTypes
    fits: list[TypeFit]
    objective: float = -np.inf
    converged: bool = False

    @property
    def log_probs(self) -> np.ndarray:
        return np.column_stack([fit.log_probs for fit in self.fits])


@dataclass(eq=False)
class EM:
    """Expectation–maximisation on some of the steps."""

    fitter: TypeFitter
    rows: np.ndarray
    advance: Advance
    stage: str
    metrics: list[Metrics] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_first = np.diff(self.fitter.view.episode[self.rows], prepend=-1) > 0

    def posterior(self, mixture: Mixture) -> Posterior:
        return mixture.latent.infer(mixture.log_probs[self.rows], self.is_first)

    def best_of(self, count: int, options: Options, rng: np.random.Generator) -> Mixture:
        """Give several random starts a few iterations each, and let the likeliest converge."""
        starts = (
            self.run(self._random_start(count, options.switching, rng), _START_ITERATIONS)
            for _ in range(options.restarts if count > 1 else 1)
        )
        return self.run(
            max(starts, key=lambda each: each.objective), options.max_iterations or _MAX_ITERATIONS
        )

    def run(self, mixture: Mixture, iterations: int) -> Mixture:
        tolerance = (1e-4 + 1e-7 * len(self.rows)) * (1 if self.stage == "final" else 10)
        objective = -np.inf
        for iteration in range(iterations + 1):
            posterior = self.posterior(mixture)
            total, before = float(posterior.log_probs.sum()), objective
            objective = (
                total - self.fitter.l2 * sum(np.sum(fit.optimum.parameters**2) for fit in mixture.fits) / 2
            )
            row = {"stage": self.stage, "types": len(mixture.fits), "log_likelihood": total / len(self.rows)}
            self.metrics.append({"iteration": len(self.metrics)} | row)
            self.advance(1, f"{len(mixture.fits)} types, log-likelihood {total / len(self.rows):.4f}")
            if (converged := abs(objective - before) < tolerance) or iteration == iterations:
                break
            fits = [self._improved(*pair) for pair in zip(mixture.fits, posterior.types.T, strict=True)]
            mixture = Mixture(mixture.latent.updated(posterior, self.is_first), fits)
        return replace(mixture, objective=objective, converged=bool(converged))

    def _random_start(self, count: int, switching: bool, rng: np.random.Generator) -> Mixture:
        group = np.arange(len(self.rows)) // _SEGMENT if switching else np.cumsum(self.is_first) - 1
        # Each type starts from a few groups, since with a fair share of them all the types would hardly differ.
        # The groups get random weights, so that the types differ even where many groups are alike.
        groups = group[-1] + 1
        few = max(1, min(groups // count, 10 * len(self.fitter.names)))
        owner, weights = rng.permutation(groups)[group] // few, rng.exponential(size=groups)[group]
        fits = [self._improved(None, (owner == k) * weights + 0.1 * few / groups) for k in range(count)]
        return Mixture(LatentTypes.even(count, switching), fits)

    def _improved(self, earlier: TypeFit | None, weights: np.ndarray) -> TypeFit:
        return self.fitter.improved(earlier, np.bincount(self.rows, weights + 1e-12, len(self.fitter.view)))


def fit_types(
    fitter: TypeFitter, single: Result, options: Options, rng: np.random.Generator, advance: Advance
) -> Result:
    """Fit the types, and first choose their number if that is asked for. `single` is the fit of one reward for all."""
    view, counts = fitter.view, _counts_to_try(options)
    scores: Diagnostics = {}
    on_all = EM(fitter, np.arange(len(view)), advance, "final")
    if not options.switching and on_all.is_first.sum() < counts[0]:
        raise IrlkitError(
            "There are fewer episodes than types. If the type changes within one, add --switching."
        )
    is_held_out = np.isin(view.steps, view.split(options.holdout, rng)[1].steps)
    if is_held_out.any():
        training = EM(fitter, np.flatnonzero(~is_held_out), advance, "search", on_all.metrics)
        mixture, scores = _search(training, replace(training, rows=np.flatnonzero(is_held_out)), options, rng)
        if len(mixture.fits) == 1:
            return replace(
                single,
                diagnostics=single.diagnostics | scores,
                resolved=single.resolved | {"types": 1, "switching": False},
            )
        mixture = on_all.run(mixture, options.max_iterations or _MAX_ITERATIONS)
    else:
        mixture = on_all.best_of(counts[0], options, rng)
    return _result(on_all, mixture, single, scores, options)


def _counts_to_try(options: Options) -> list[int]:
    return [options.types] if isinstance(options.types, int) else list(range(2, _MAX_TYPES + 1))


def _search(
    training: EM, held_out: EM, options: Options, rng: np.random.Generator
) -> tuple[Mixture, Diagnostics]:
    """Fit one type and then more. With "auto", stop when one more gains under two standard errors on held-out steps."""
    unit = independent_units(held_out.is_first, 10)
    best = training.best_of(1, options, rng)
    log_probs = {1: held_out.posterior(best).log_probs}

    def gain(count: int, over: int) -> tuple[float, float]:
        gains = np.bincount(unit, log_probs[count] - log_probs[over])
        return gains.sum() / len(unit), np.sqrt(gains.var() * len(gains) ** 2 / max(len(gains) - 1, 1)) / len(
            unit
        )

    for count in _counts_to_try(options):
        mixture = training.best_of(count, options, rng)
        log_probs[count] = held_out.posterior(mixture).log_probs
        mean, error = gain(count, len(best.fits))
        if options.types == "auto" and mean <= 2 * error + 1 / len(unit):
            break
        best = mixture
    mean, error = gain(len(best.fits), 1)
    return best, {
        "types": len(best.fits),
        "held_out_log_likelihood": float(log_probs[len(best.fits)].mean()),
        "held_out_by_types": {str(count): float(each.mean()) for count, each in log_probs.items()},
        "held_out_gain": float(mean),
        "held_out_gain_error": float(error),
    }


def _result(em: EM, mixture: Mixture, single: Result, scores: Diagnostics, options: Options) -> Result:
    fitter = em.fitter
    shares = em.posterior(mixture).types.mean(0) if options.switching else mixture.latent.initial
    order = np.argsort(-shares, kind="stable")
    mixture = replace(mixture, latent=mixture.latent.reordered(order), fits=[mixture.fits[k] for k in order])
    posterior, shares = em.posterior(mixture), shares[order]

    form, inferred = _joint_form(em, mixture, posterior)
    names = [[f"type {k}: {name}" for name in fitter.names] for k in range(len(order))]
    fixed = {
        f"type {k}: {name}": value for k in range(len(order)) for name, value in (options.fixed or {}).items()
    }
    form = form.among([name for own in names for name in own], fixed)
    forms = [replace(form.among(own), names=fitter.names, fixed=tuple(options.fixed or ())) for own in names]
    policies, rewards = zip(*map(fitter.member, mixture.fits, forms), strict=True)

    optima = [fit.optimum for fit in mixture.fits if fit.optimum.derivatives and not fitter.l2]
    if any(is_separated(each.parameters, each.derivatives.information) for each in optima):  # type: ignore[union-attr]
        inferred["notes"].append(
            "Some type's choices are predicted perfectly, so its weights have no finite estimate. Try fewer types, "
            "or --l2 above 0."
        )
    if scores and scores["held_out_gain"] <= 2 * scores["held_out_gain_error"]:
        inferred["notes"].append(
            "These types predict held-out choices no better than one does, so they may be noise. Try --types auto."
        )
    kept = ("model", "states", "features", "coverage", "exogenous", "l2", "log_likelihood_of_chance")
    diagnostics = {name: single.diagnostics[name] for name in kept if name in single.diagnostics} | {
        "converged": mixture.converged,
        "iterations": len(em.metrics),
        "types": len(order),
        "shares": shares.tolist(),
        "decisions": len(em.rows),
        "log_likelihood": float(posterior.log_probs.sum()),
        "log_likelihood_per_step": float(posterior.log_probs.mean()),
    }
    return replace(
        single,
        policy=MixedPolicy(policies, mixture.latent, shares),
        reward=MixedReward(rewards, shares, form),
        metrics=em.metrics,
        diagnostics=diagnostics | scores | inferred,
        resolved=single.resolved | {"types": len(order)},
    )


def _joint_form(em: EM, mixture: Mixture, posterior: Posterior) -> tuple[LinearForm, Diagnostics]:
    """Return all the types' weights, with errors that include the uncertainty about each step's type.

    The curvature is what it would be if the types were known, less the information that is missing (Louis, 1982).
    That is the derivative of the scores through the posterior alone, and is taken by finite differences.
    """
    fits, latent, count = mixture.fits, mixture.latent, len(mixture.fits)
    features = fits[0].family.features
    names = [f"type {k}: {name}" for k in range(count) for name in features.names]
    parameters, scale = np.hstack([fit.optimum.parameters for fit in fits]), np.tile(features.scale, count)
    if len(names) > _MAX_PARAMETERS or fits[0].optimum.derivatives is None:
        note = f"With more than {_MAX_PARAMETERS} weights in all, the types get no standard errors."
        return LinearForm(names, parameters / scale), {"notes": [note]}

    # The initial shares and each row of the switches have a logit for every type but the first.
    table = np.vstack([latent.initial] + ([] if latent.switches is None else [latent.switches]))
    size = len(names) + table[:, 1:].size
    unit = independent_units(em.is_first, 3 * size)
    steps, choice = np.arange(len(unit)), em.fitter.choice_of_step
    by_unit = sparse.csr_array((np.ones(len(unit)), (unit, steps)))
    derivatives = [fit.optimum.derivatives for fit in fits if fit.optimum.derivatives]
    psi = [each.scores(slice(None)) for each in derivatives]

    def latent_counts(posterior: Posterior) -> np.ndarray:
        counts = (posterior.types * em.is_first[:, None])[:, None]
        counts = counts if posterior.moves is None else np.concatenate([counts, posterior.moves], 1)
        return (by_unit @ counts.reshape(len(unit), -1)).reshape(-1, *table.shape)

    def scores(posterior: Posterior) -> np.ndarray:
        counts = latent_counts(posterior)
        of_logits = (counts - counts.sum(2, keepdims=True) * table)[..., 1:].reshape(len(counts), -1)
        weighted = (sparse.csr_array((each, (unit, choice))) for each in posterior.types.T)
        return np.hstack([*(each @ own for each, own in zip(weighted, psi, strict=True)), of_logits])

    def total_score_at(change: np.ndarray) -> np.ndarray:
        of_weights, of_logits = np.split(change, [len(names)])
        shifts = [own @ each for own, each in zip(psi, of_weights.reshape(count, -1), strict=True)]
        odds = table * np.exp(np.pad(of_logits.reshape(len(table), -1), [(0, 0), (1, 0)]))
        odds /= odds.sum(1, keepdims=True)
        moved = LatentTypes(odds[0], None if latent.switches is None else odds[1:])
        return scores(moved.infer(mixture.log_probs + np.column_stack(shifts)[choice], em.is_first)).sum(0)

    totals, step = scores(posterior), 1e-6
    missing = np.array([total_score_at(change) - totals.sum(0) for change in step * np.eye(size)]) / step
    of_logits = [
        n * (np.diag(p) - np.outer(p, p))
        for n, p in zip(latent_counts(posterior).sum((0, 2)), table[:, 1:], strict=True)
    ]
    curvature = block_diag(*(each.curvature for each in derivatives), *of_logits) - (missing + missing.T) / 2
    # The ridge keeps a switch that never happens from being reported as a weight that is not identified.
    information = block_diag(
        *(each.information for each in derivatives), *(each + np.eye(count - 1) for each in of_logits)
    )
    dynamics = [em.fitter.dynamics_covariance(fit) for fit in fits]
    logits = [f"logit {i}" for i in range(size - len(names))]
    units = np.arange(len(totals))
    inference = infer(
        np.pad(parameters, (0, len(logits))),
        Derivatives(totals.sum(0), totals.__getitem__, curvature, information),
        Choices.tally(0 * units, units, 0 * units, units),
        Features(np.zeros((0, size)), names + logits, 1, False, np.append(scale, np.ones(len(logits)))),
        em.fitter.l2,
        None if dynamics[0] is None else block_diag(*dynamics, np.zeros((len(logits),) * 2)),
    )
    inferred: Diagnostics = {
        "parameters": inference.parameters if em.fitter.l2 else round(inference.parameters),
        "unidentified": inference.unidentified,
        "notes": inference.notes,
    }
    if latent.switches is None:
        jacobian = (np.diag(latent.initial) - np.outer(latent.initial, latent.initial))[:, 1:]
        variances = np.diag(jacobian @ inference.form.among(logits).covariance("sandwich") @ jacobian.T)
        inferred["share_errors"] = np.sqrt(np.abs(variances)).tolist()
    return inference.form.among(names), inferred
