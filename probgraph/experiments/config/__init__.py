"""The types of the config keys, and the models, data and samplers that they describe."""
