"""What `judge` returns, as data, as text and in a notebook."""

import json
from dataclasses import dataclass, field
from html import escape
from typing import Any

import pandas as pd

from irlkit.data.demos import Demos
from irlkit.evaluation.judging.case import EvalContext
from irlkit.evaluation.judging.verdict import Grade
from irlkit.evaluation.returns import Evaluation


@dataclass(frozen=True, eq=False, repr=False)
class Judgement:
    grade: Grade
    """good, partial, length, no-better, backwards or unknown."""
    verdict: str
    findings: list[str]
    not_checked: list[str]
    checks: pd.DataFrame
    """A row for each: its value, with an interval where it is sampled, beside the controls' and the baselines'."""
    tables: dict[str, pd.DataFrame]
    """Whichever apply of "feature counts", "visits", "inputs" and "unreached"."""
    evaluation: Evaluation | None
    """The policy's returns, where there is a policy and an environment."""
    case: EvalContext = field(repr=False)
    reproduced: Demos | None = None
    """The policy's episodes, from the demonstrations' starts where those are known."""

    @property
    def figures(self) -> pd.DataFrame:
        """`checks` as text, without the empty columns."""
        numbers = self.checks.drop(columns="meaning")
        text = numbers.map(lambda value: "" if pd.isna(value) else f"{round(value, 3) + 0:.3f}").astype(str)
        interval = (" (" + text["low"] + " to " + text["high"] + ")").where(numbers["low"].notna(), "")
        beside = numbers.drop(columns=["value", "low", "high"]).dropna(axis="columns", how="all")
        return text.assign(value=text["value"].replace("", "none") + interval)[["value", *beside]]

    def to_dict(self) -> dict[str, Any]:
        checks = json.loads(self.checks.drop(columns="meaning").to_json(orient="index"))
        return {
            "grade": self.grade,
            "verdict": self.verdict,
            "findings": self.findings,
            "not_checked": self.not_checked,
            "checks": {
                name: {key: each for key, each in row.items() if each is not None or key == "value"}
                for name, row in checks.items()
            },
        }

    def __repr__(self) -> str:
        table = [self.figures.to_string(index_names=False)] if len(self.checks) else []
        gaps = (
            ["Not checked:\n" + "\n".join(f"- {gap}" for gap in self.not_checked)] if self.not_checked else []
        )
        return "\n\n".join(["\n".join([self.verdict, *self.findings]), *table, *gaps])

    def _repr_html_(self) -> str:
        remarks = [*self.findings, *(f"Not checked: {gap}" for gap in self.not_checked)]
        items = "".join(f"<li>{escape(each)}</li>" for each in remarks)
        return (
            f"<p><b>{escape(self.verdict)}</b></p><ul>{items}</ul>{self.figures.to_html(index_names=False)}"
        )
