"""The compare task: fit several models to the same data, and rank them by LOO and by evidence."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import pandas as pd

from probgraph.experiments.config import candidates
from probgraph.experiments.config.errors import ConfigError
from probgraph.experiments.config.problems import Problem
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.tables import writing
from probgraph.experiments.tasks import comparison
from probgraph.experiments.tasks.fit import ModelFit
from probgraph.experiments.tasks.runs import Run, Stats, leader_only

# An ELPD difference below 4 is small whatever its error (Sivula et al. 2020), and a Bayes factor
# below 3 is "not worth more than a bare mention" (Kass and Raftery 1995).
_SMALL_ELPD, _SMALL_LOG_FACTOR = 4.0, 1.1


def compare(experiment: Experiment, run: Run) -> Stats:
    task, problems = experiment.task, _problems(experiment)
    files = {f"{name}: {role}": x for name, p in problems.items() for role, x in p.files.items()}
    digest = next(iter(problems.values())).data_hash()
    run.begin(files, digest)

    entries = {}
    for name, problem in problems.items():
        fitting = ModelFit(experiment, problem, run, candidates.folder_of(name))
        with candidates.naming_model(name):
            if "loo" in task.methods:
                fitting.sample()
            if "evidence" in task.methods:
                fitting.find_evidence(task.nested, "task.nested")
            fitting.write_plots_and_report()
        stats = {k: x for k, x in fitting.stats.items() if not k.startswith("mean ")}
        entries[name] = comparison.Entry(run.folder / fitting.within, digest, stats)
    return _rank(entries, run) or {}


@leader_only
def _rank(entries: dict[str, comparison.Entry], run: Run) -> Stats:
    table = comparison.table(entries).rename_axis("model")
    scores = [name for name in ("elpd_loo", "log_evidence") if name in table]
    table = table.sort_values(scores, ascending=False)
    writing.write_csv(table, run.output(comparison.FILE))
    print(writing.as_text(comparison.headline(table)), "", *_conclusions(table), sep="\n")
    return {f"best by {name}": table[name].idxmax() for name in scores}


def _problems(experiment: Experiment) -> dict[str, Problem]:
    """Build every model before any is fitted, so that a mistake shows at once."""
    data, problems = experiment.observations(), {}
    if "loo" in experiment.task.methods and not experiment.inference.log_likelihood:
        raise ConfigError("inference.log_likelihood", "LOO needs it.")
    for entry in experiment.task.models:
        with candidates.naming_model(entry["name"]):
            if entry.get("stochastic"):
                raise ValueError("A stochastic model has neither LOO nor an evidence here.")
            problem = experiment.build(candidates.model_of(entry), data)
        problems[entry["name"]] = dataclasses.replace(problem, name=entry["name"])
    experiment.check_data_used(problems.values())
    (first, digest), *others = ((name, x.data_hash()) for name, x in problems.items())
    if unlike := [name for name, other in others if other != digest]:
        raise ConfigError("task.models", f"{first!r} and {unlike[0]!r} observe different data.")
    return problems


def _conclusions(table: pd.DataFrame) -> Iterator[str]:
    if "elpd_difference" in table:
        yield _lead("LOO", table, "elpd_difference", _SMALL_ELPD)
        if doubtful := table.index[table["high_k"] > 0].tolist():
            yield (
                f"LOO is not reliable for {', '.join(doubtful)}: some observations sway the fit "
                f"too much. Each model's {comparison.LOO_FILE} shows which, by their Pareto k."
            )
    if "log_bayes_factor" in table:
        yield _lead("the log evidence", table, "log_bayes_factor", _SMALL_LOG_FACTOR)
        yield "The evidence depends on how wide the priors are, even where the posterior does not."


def _lead(method: str, table: pd.DataFrame, column: str, small: float) -> str:
    ranked = table.dropna(subset=column).sort_values(column, ascending=False)
    if len(ranked) < 2:
        return (
            f"The models split the data into different observations, so {method} cannot rank them."
        )
    best, second = ranked.index[:2]
    gap, error = -ranked[column].iloc[1], ranked[f"{column}_error"].iloc[1]
    doubt = "" if gap > max(small, 2 * error) else ", which is too little to choose by"
    return f"By {method}, {best} leads {second} by {gap:.1f} ± {error:.1f}{doubt}."
