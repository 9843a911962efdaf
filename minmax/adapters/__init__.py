"""Adapters that present users' functions, modules and random generators as a `Game`."""
