"""What every forecaster of surveillance counts returns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from probgraph.models.surveillance.table import CountTable

if TYPE_CHECKING:
    import xarray as xr

    from probgraph.ppl import Model


@dataclass(frozen=True, eq=False)
class CountForecast:
    """Draws of future counts, and of what the model knows about the present.

    Attributes:
        table: The counts that were fitted.
        draws: (draw, date, place): the counts on the dates after the table's last.
        nowcast: (draw, date, place): what the newest counts will be once they are complete.
        growth_rate: (draw, place): the present exponential growth rate, per day.
        r_t: (draw, date, place): the reproduction number, on the table's dates.
        model: The model that was fitted.
        idata: Its posterior.
    """

    table: CountTable
    draws: xr.DataArray
    nowcast: xr.DataArray | None = None
    growth_rate: xr.DataArray | None = None
    r_t: xr.DataArray | None = None
    model: Model | None = None
    idata: Any = None

    @property
    def doubling_time(self) -> xr.DataArray | None:
        """(draw, place): log(2) / `growth_rate`, in days. A negative one is a halving time.

        It passes through infinity as growth turns to decline, so take quantiles of the rate.
        """
        return None if self.growth_rate is None else math.log(2) / self.growth_rate
