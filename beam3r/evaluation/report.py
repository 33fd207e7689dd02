"""Results as tables and as JSON. The summary gives each case the same weight."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from beam3r.evaluation.map_metrics import Scores
from beam3r.evaluation.scoring import CaseResult, PlanOptions, mean_scores

# Two tables, so that each fits a narrow terminal.
COLUMNS = {
    "Challenge metrics": ("beam_mae", "idd", "plan_mae", "gamma_percent", "dvh_score"),
    "In tissue": ("net_rms", "tissue_idd", "total", "tissue_mae", "noise_floor", "projected_mae"),
}
PERCENTAGES = ("gamma_percent", "dvh_score")


def tables(results: Sequence[CaseResult], options: PlanOptions, per_map: bool = False) -> Iterator[Table]:
    summary = mean_scores(result.scores for result in results)
    for title, known in COLUMNS.items():
        keys = [key for key in known if key in summary]
        notes = [f"gamma: {options.gamma}"] if "gamma_percent" in keys else []
        for result in results if "dvh_score" in keys else ():
            for label, percent in result.uncovered_percent.items():
                notes.append(f"{result.name}: {percent:.3g} % of label {label} is beyond the CT, and not scored")
        table = Table(
            title=title,
            caption=Text("\n".join(notes), "table.caption") if notes else None,
            box=box.SIMPLE_HEAD,
            padding=(0, 0, 0, 1),
            pad_edge=False,
            show_edge=False,
            title_justify="left",
            caption_justify="left",
        )
        table.add_column("case", no_wrap=True)
        for key in keys:
            table.add_column(key.replace("_", " "), justify="right", overflow="fold")
        for result in results:
            table.add_row(Text(result.name), *_cells(result.scores, keys))
            for name, scores in result.maps.items() if per_map else ():
                table.add_row(f" {name}", *_cells(scores, keys), style="dim")
        if len(results) > 1:
            table.add_row(f"mean of {len(results)}", *_cells(summary, keys), style="bold")
        yield table


def as_json(results: Sequence[CaseResult], options: PlanOptions, failed: Mapping[str, str]) -> str:
    report = {
        "gamma_criteria": asdict(options.gamma) if options.gamma else None,
        "target_label": options.target_label,
        "mean": mean_scores(result.scores for result in results),
        "cases": [asdict(result) for result in results],
        "failed": dict(failed),
    }
    return json.dumps(_nan_as_null(report), indent=1, allow_nan=False) + "\n"


def _cells(scores: Scores, keys: Sequence[str]) -> list[str]:
    def cell(key: str) -> str:
        if key not in scores:
            return ""
        return "n/a" if math.isnan(scores[key]) else f"{scores[key]:.{2 if key in PERCENTAGES else 4}f}"

    return [cell(key) for key in keys]


def _nan_as_null(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _nan_as_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_nan_as_null(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
