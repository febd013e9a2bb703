"""What a prediction makes of new data, without compiling one."""

from probgraph.ppl.predictive.data import PredictionData


def new_value(model, name, data=None, coords=None):
    """The named array on the entries that are asked for."""
    new_data = PredictionData(model, data, coords)
    return new_data.asked_value(next(x for x in new_data.variables if x.name == name))
