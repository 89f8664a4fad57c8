from collections.abc import Iterable
from pathlib import Path

import irlkit
from irlkit.algorithms import ALGORITHMS
from irlkit.cli.common import print_fields, print_json
from irlkit.data.review import as_text, review
from irlkit.errors import listing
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
        "finished": manifest.finished,
        "has_reward": "reward" in manifest.models,
        "demos": manifest.demos and manifest.demos.model_dump(exclude={"versions"}),
        "options": manifest.options,
        "diagnostics": manifest.diagnostics,
        "versions": manifest.versions,
    }
    if json:
        print_json(facts)
    else:
        diagnostics = dict(manifest.diagnostics)
        diagnostics |= {"unidentified": listing(diagnostics.get("unidentified", ())) or None}
        diagnostics |= {"notes": _lines(diagnostics.get("notes", ()))}
        print_fields(facts | {"diagnostics": None} | diagnostics)


def _show_demos(demos: irlkit.Demos, json: bool) -> None:
    facts = review(demos)
    given = {"env"} if demos.env else set()
    lacks = {name: algorithm.lacks(demos, given) for name, algorithm in ALGORITHMS.items()}
    if json:
        print_json(
            facts
            | {"algorithms": {name: {"allowed": not lack, "lacks": lack} for name, lack in lacks.items()}}
        )
        return
    ranges, balance, warnings = (facts.pop(name) for name in ("ranges", "action_balance", "warnings"))
    shares = {
        name: listing((f"{label} {share:.1%}" for label, share in each.items()), 12)
        for name, each in balance.items()
    }
    print_fields(
        facts
        | {
            "experts": facts["experts"] or None,
            "partial_episodes": facts["partial_episodes"] or None,
            "final_observations": f"in {facts['final_observations']:,} episodes",
            "action balance": _lines(f"{name}: {text}" for name, text in shares.items()),
            "ranges": _lines(
                f"{name}: {as_text(low)} to {as_text(high)}" for name, (low, high) in ranges.items()
            ),
            "can fit": ", ".join(name for name, lack in lacks.items() if not lack) or "nothing",
            "cannot fit": _lines(
                f"{name} needs {'; and '.join(lack)}" for name, lack in lacks.items() if lack
            ),
            "warnings": _lines(warnings),
        }
    )


def _lines(lines: Iterable[str], most: int = 30) -> str | None:
    lines = list(lines)
    return (
        "\n".join(lines[:most] + [f"and {len(lines) - most:,} more; see --json"] * (len(lines) > most))
        or None
    )
