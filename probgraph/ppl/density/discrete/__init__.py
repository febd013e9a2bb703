"""What it takes to sum out discrete latents: which entries a term reads, and in what order."""
