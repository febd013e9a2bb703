"""Non-reversible parallel tempering, from the prior to the posterior."""
