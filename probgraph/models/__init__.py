"""Ready-made models, each written on the graph with the public interface."""

from probgraph.models.epidemics.chain_binomial import (
    ScoredTransitions,
    chain_binomial,
    chain_binomial_log_prob,
)
from probgraph.models.epidemics.compartments import (
    SEIR,
    SEIRD,
    SIR,
    Compartments,
    Flow,
    Infection,
    reproduction_number,
)
from probgraph.models.epidemics.counts import Counts, Tally
from probgraph.models.epidemics.deterministic import integrate
from probgraph.models.epidemics.forecasts import Forecast, forecast
from probgraph.models.epidemics.model import Epidemic
from probgraph.models.epidemics.outbreaks import (
    epidemic,
    seir,
    seird,
    sir,
    stochastic_epidemic,
    stochastic_seir,
)
from probgraph.models.epidemics.transmission import Changes, Decay, RandomWalk, Transmission
from probgraph.models.regression import glm
from probgraph.models.surveillance.backtest import (
    Backtest,
    backtest,
    flat_baseline,
    weighted_interval_score,
)
from probgraph.models.surveillance.nowcasts import incomplete_counts, nowcast
from probgraph.models.surveillance.pooled import forecast_counts, pooled_regression
from probgraph.models.surveillance.renewals import forecast_renewal, renewal
from probgraph.models.surveillance.reporting import reporting_delays
from probgraph.models.surveillance.result import CountForecast
from probgraph.models.surveillance.table import CountTable

__all__ = [
    "SEIR",
    "SEIRD",
    "SIR",
    "Backtest",
    "Changes",
    "Compartments",
    "CountForecast",
    "CountTable",
    "Counts",
    "Decay",
    "Epidemic",
    "Flow",
    "Forecast",
    "Infection",
    "RandomWalk",
    "ScoredTransitions",
    "Tally",
    "Transmission",
    "backtest",
    "chain_binomial",
    "chain_binomial_log_prob",
    "epidemic",
    "flat_baseline",
    "forecast",
    "forecast_counts",
    "forecast_renewal",
    "glm",
    "incomplete_counts",
    "integrate",
    "nowcast",
    "pooled_regression",
    "renewal",
    "reporting_delays",
    "reproduction_number",
    "seir",
    "seird",
    "sir",
    "stochastic_epidemic",
    "stochastic_seir",
    "weighted_interval_score",
]
