"""Results in ArviZ's form: recording draws, diagnosing them and summarising them."""
