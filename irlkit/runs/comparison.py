"""One table of several runs' weights and fit, as text, HTML or LaTeX."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

import pandas as pd

from irlkit.data.demos import Demos
from irlkit.errors import IrlkitError, printable, unknown
from irlkit.files import PathLike
from irlkit.models.expressions import Expression, with_backticks
from irlkit.runs.estimates import (
    Function,
    Functions,
    has_likelihood,
    information_criteria,
    linear_form,
    named_functions,
)
from irlkit.runs.run import Run, as_run

_STARS = {0.001: "***", 0.01: "**", 0.05: "*"}
_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    # After a line break, LaTeX would take these for its own arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "−": "$-$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o "
    "pi rho varsigma sigma tau upsilon phi chi psi omega"
)
_LATEX |= {chr(0x3B1 + i): "$o$" if name == "o" else f"$\\{name}$" for i, name in enumerate(_GREEK.split())}

Row = list[str]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Runs side by side. `str()` gives it as text."""

    names: list[str]
    sections: list[list[Row]]
    """The weights, their functions and the fit. A row is a label, and a cell for each run."""
    note: str

    def to_frame(self) -> pd.DataFrame:
        rows = [row for section in self.sections for row in section]
        return pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], self.names)

    def to_html(self) -> str:
        def line(row: Row, tag: str) -> str:
            cells = "".join(f'<{tag} style="text-align: center">{escape(cell)}</{tag}>' for cell in row[1:])
            return f'<tr><th style="text-align: left">{escape(row[0])}</th>{cells}</tr>'

        lines = ["<table>", f'<caption style="caption-side: bottom">{escape(self.note)}</caption>']
        lines += [f"<thead>{line(['', *self.names], 'th')}</thead>"]
        for section in self.sections:
            lines += [
                '<tbody style="border-top: 1px solid">',
                *(line(row, "td") for row in section),
                "</tbody>",
            ]
        return "\n".join([*lines, "</table>"])

    def to_latex(self) -> str:
        """Write a `tabular` that needs no package."""
        lines = [rf"\begin{{tabular}}{{l{'c' * len(self.names)}}}", r"\hline"]
        lines += [" & ".join(map(_latex_text, ["", *self.names])) + r" \\", r"\hline"]
        for section in self.sections:
            lines += [
                " & ".join([_latex_text(row[0]), *map(_latex_cell, row[1:])]) + r" \\" for row in section
            ]
            lines.append(r"\hline")
        span = rf"\multicolumn{{{len(self.names) + 1}}}{{l}}"
        lines += [
            rf"{span}{{\footnotesize {_latex_text(each)}}} \\" for each in re.split(r"(?<=\.) ", self.note)
        ]
        return "\n".join([*lines, r"\end{tabular}"])

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return printable(f"{self.to_frame().to_string()}\n{self.note}")


def compare_runs(
    runs: Sequence[Run | PathLike] | Mapping[str, Run | PathLike],
    *,
    functions: Functions = (),
    demos: Demos | PathLike | None = None,
    errors: str = "sandwich",
    digits: int = 4,
) -> Comparison:
    """Put runs' weights, standard errors and measures of fit in one table.

    Args:
        runs: Runs with linear rewards, or their folders; as a dict, under the columns' headings.
        functions: Functions of the weights, as in `Run.estimate`. A run that lacks one's weights gets a blank.
        demos: New demonstrations, on which each run's log-likelihood is reported too.
        errors: sandwich, hessian or opg.
        digits: Significant digits.
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else runs
    if not given or digits < 1:
        raise IrlkitError("A table needs at least one run, and at least one digit.")
    names = list(map(str, given)) if isinstance(given, Mapping) else _headings(given)
    loaded = list(map(as_run, given.values() if isinstance(given, Mapping) else given))
    weights = {name for run in loaded for name in linear_form(run).names}
    named = {
        name: with_backticks(each, weights) if isinstance(each, str) else each
        for name, each in named_functions(functions).items()
    }
    applicable = [{name: each for name, each in named.items() if not _lacking(run, each)} for run in loaded]
    for name in named.keys() - set().union(*applicable):
        raise unknown("weight", _lacking(loaded[0], named[name])[0], linear_form(loaded[0]).names)
    sections = [
        _estimates([_weights(run, errors) for run in loaded], digits),
        _estimates(
            [
                run.estimate(own, errors) if own else pd.DataFrame()
                for run, own in zip(loaded, applicable, strict=True)
            ],
            digits,
        ),
        _side_by_side([_fit(run, demos, digits) for run in loaded]),
    ]
    stars = ", ".join(f"{marks} p < {level}" for level, marks in reversed(_STARS.items()))
    return Comparison(
        names, list(filter(None, sections)), f"Standard errors ({errors}) are in brackets. {stars}."
    )


def _headings(runs: Sequence[Run | PathLike]) -> list[str]:
    names = [f"({i + 1})" if isinstance(run, Run) else Path(run).name for i, run in enumerate(runs)]
    return names if len(set(names)) == len(names) else list(map(str, runs))


def _lacking(run: Run, function: Function) -> list[str]:
    names = linear_form(run).names
    return (
        [name for name in Expression(function, names).names if name not in names]
        if isinstance(function, str)
        else []
    )


def _weights(run: Run, errors: str) -> pd.DataFrame:
    table = linear_form(run).summary(errors).rename(columns={"weight": "estimate"})
    return table[table["estimate"] != 0] if "selected" in run.diagnostics else table


def _estimates(tables: list[pd.DataFrame], digits: int) -> list[Row]:
    """Give each estimate a row, and its standard error the next."""
    rows: list[Row] = []
    for name in dict.fromkeys(name for table in tables for name in table.index):
        cells = [_cells(table.loc[name], digits) if name in table.index else ("", "") for table in tables]
        rows += [[name, *(cell[0] for cell in cells)], ["", *(cell[1] for cell in cells)]]
    return rows


def _cells(row: pd.Series, digits: int) -> tuple[str, str]:
    stars = next((marks for level, marks in _STARS.items() if row.get("p", 1) < level), "")
    if pd.notna(row["std_error"]):
        below = f"({_number(row['std_error'], digits)})"
    else:
        below = "(fixed)" if row.get("fixed") else "(not identified)" if "p" in row else ""
    return _number(row["estimate"], digits) + stars, below


def _number(value: float, digits: int) -> str:
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:#.{digits}g}".removesuffix(".")


def _fit(run: Run, demos: Demos | PathLike | None, digits: int) -> dict[str, str]:
    facts = run.diagnostics
    cells = (
        {"Discount": f"{run.config['discount']:.{max(digits, 5)}g}"}
        if run.config.get("discount") is not None
        else {}
    )
    if "discount_interval" in facts:
        interval = "{:.4g} to {:.4g}".format(*facts["discount_interval"])
        cells["Its 95% interval"] = interval if facts["discount_identified"] else "not identified"
    if run.manifest.demos:
        cells["Episodes"] = f"{run.manifest.demos.episodes:,}"
    if "decisions" in facts:
        cells["Decisions"] = f"{facts['decisions']:,}"
    if "parameters" in facts:
        cells["Parameters"] = f"{facts['parameters']:.4g}"
    if "log_likelihood" in facts:
        cells["Log-likelihood"] = f"{facts['log_likelihood']:,.3f}"
    if has_likelihood(run):
        cells |= {name: f"{value:,.1f}" for name, value in information_criteria(run).items()}
    if demos is not None:
        cells["New data, nats a decision"] = _number(run.log_likelihood(demos), digits)
    return cells


def _side_by_side(columns: list[dict[str, str]]) -> list[Row]:
    labels = dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column)
    return [[label, *(column.get(label, "") for column in columns)] for label in labels]


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(printable(text).split()))


def _latex_cell(cell: str) -> str:
    """Set a number with a true minus sign, and its stars raised."""
    if not (number := re.fullmatch(r"(\(?-?[\d,.]+)(?:e\+?(-?)0*(\d+))?(\)?)(\**)", cell)):
        return _latex_text(cell)
    mantissa, sign, exponent, bracket, stars = number.groups()
    power = rf" \times 10^{{{sign}{exponent}}}" if exponent else ""
    return f"${mantissa.replace(',', '{,}')}{power}{bracket}" + (f"{{}}^{{{stars}}}$" if stars else "$")
