from pathlib import Path
from typing import Literal

import irlkit
from irlkit.cli.common import assignments, print_fields, print_json
from irlkit.errors import IrlkitError

Errors = Literal["sandwich", "hessian", "opg"]


def table(
    *runs: Path,
    function: tuple[str, ...] = (),
    demos: Path | None = None,
    format: Literal["text", "html", "latex"] = "text",
    errors: Errors = "sandwich",
    digits: int = 4,
) -> None:
    """Print runs' weights, standard errors and measures of fit side by side.

    Args:
        runs: The runs' folders.
        function: Functions of the weights to add, like 'value of time = 60 * time / cost'.
        demos: New demonstrations, on which each run's log-likelihood is reported too.
        format: text, html or latex.
        errors: The kind of standard error.
        digits: Significant digits.
    """
    comparison = irlkit.compare_runs(
        runs, functions=assignments(function), demos=demos, errors=errors, digits=digits
    )
    print({"text": str(comparison), "html": comparison.to_html(), "latex": comparison.to_latex()}[format])


def run_test(
    run: Path,
    /,
    *hypotheses: str,
    against: Path | None = None,
    errors: Errors = "sandwich",
    json: bool = False,
) -> None:
    """Test hypotheses about a run's weights, or one run against another.

    Args:
        run: The run's folder.
        hypotheses: Equations for a joint Wald test, like 'time = 2 * cost'. A name alone is tested against 0.
        against: Another run, for a likelihood-ratio test. One must be a special case of the other.
        errors: The kind of standard error, for a Wald test.
        json: Print JSON.
    """
    if bool(hypotheses) == (against is not None):
        raise IrlkitError("Give either hypotheses, like 'time = 0', or another run with --against.")
    loaded = irlkit.load_run(run)
    result = loaded.likelihood_ratio_test(against) if against else loaded.wald_test(hypotheses, errors)
    facts = {
        "test": result.name,
        **result.to_dict(),
        "degrees_of_freedom": round(result["degrees_of_freedom"]),
    }
    (print_json if json else print_fields)(facts)
