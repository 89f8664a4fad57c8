"""Exporting a run's policy, for use without irlkit."""

from pathlib import Path

from irlkit.errors import IrlkitError
from irlkit.files import PathLike, refuse_overwrite, replacing
from irlkit.models.chunks import ChunkedPolicy
from irlkit.models.mixture_policy import MixturePolicy
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.runs.run import Run, as_run

_BY_ENDING = {".zip": "sb3", ".onnx": "onnx"}


def export_policy(run: Run | PathLike, out: PathLike, *, to: str | None = None, force: bool = False) -> str:
    """Write the policy, and return the name of the call that opens it.

    Args:
        run: A run, or its folder.
        out: The file to write.
        to: sb3 or onnx; by default as the name's ending says (.zip or .onnx).
        force: Replace the file if it exists.
    """
    out, run = Path(out), as_run(run)
    to = to or _BY_ENDING.get(out.suffix.lower())
    if to not in _BY_ENDING.values():
        raise IrlkitError("A policy is exported to Stable-Baselines3 or ONNX. End the name in .zip or .onnx.")
    refuse_overwrite(out, force)
    policy = run.policy.chief if isinstance(run.policy, MixturePolicy) else run.policy
    if policy.has_memory or isinstance(policy, ChunkedPolicy):
        raise IrlkitError(
            "This policy carries a state from step to step, which an export would lose. Use irlkit.load_run."
        )
    if not isinstance(policy, NeuralPolicy):
        raise IrlkitError(
            "This policy is a table, and only networks are exported. Record it as an expert, and fit bc."
        )
    with replacing(out) as draft:
        if to == "onnx":
            from irlkit.runs.exports.onnx import write_onnx

            write_onnx(policy.network, draft)
            return "onnxruntime.InferenceSession"
        from irlkit.runs.exports.sb3 import write_sb3

        return f"stable_baselines3.{write_sb3(policy.network, run.config.get('solver', run.algorithm), draft)}.load"
