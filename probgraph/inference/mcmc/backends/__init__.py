"""Where the chains run: on host threads, or vectorized in one program."""
