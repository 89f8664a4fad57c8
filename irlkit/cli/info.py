from pathlib import Path

import irlkit
from irlkit.cli.common import print_fields, print_json
from irlkit.runs.manifest import read_manifest


def info(path: Path, /, *, json: bool = False) -> None:
    """Describe demonstrations or a run.

    Args:
        path: A demonstrations file, or a run's folder.
        json: Print JSON.
    """
    if path.is_dir():
        _show_run(path, json)
    else:
        _show_demos(irlkit.load_demos(path), json)


def _show_run(folder: Path, json: bool) -> None:
    manifest = read_manifest(folder)
    facts = {
        "algorithm": manifest.algorithm,
        "env": (manifest.data.get("task") or {}).get("id"),
        "env_steps": manifest.env_steps,
        "has_reward": "reward" in manifest.models,
        "demos": manifest.demos and manifest.demos.model_dump(exclude={"versions"}),
        "options": manifest.options,
        "diagnostics": manifest.diagnostics,
        "versions": manifest.versions,
    }
    if json:
        print_json(facts)
    else:
        print_fields(
            {name: value for name, value in facts.items() if name != "diagnostics"} | manifest.diagnostics
        )


def _show_demos(demos: irlkit.Demos, json: bool) -> None:
    facts = {"episodes": len(demos), "steps": demos.steps, "env": demos.env, "mean_return": demos.mean_return}
    (print_json if json else print_fields)(facts)
