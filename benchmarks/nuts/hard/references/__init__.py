"""The right answers to the hard posteriors, none of which is found with probgraph."""
