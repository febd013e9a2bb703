"""What a prediction makes of new data, without compiling one."""

from probgraph.ppl.predictive.data import PredictionData


def new_value(model, name, data=None, coords=None):
    """The named array on the entries that are asked for."""
    setting = PredictionData(model, data, coords)
    return setting.asked_value(next(x for x in setting.variables if x.name == name))
