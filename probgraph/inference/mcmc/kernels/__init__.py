"""The compiled transitions: NUTS, HMC, ChEES and slice sampling, and the metric that they use."""
