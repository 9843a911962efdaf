"""Training runs: their specifications, their records, and the processes that execute them."""
