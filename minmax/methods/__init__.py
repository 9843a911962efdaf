"""The methods. Each is one pure step, written once for toys, batched seeds and users' modules."""
