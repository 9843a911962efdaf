"""Runs a method's one step fast: traced once, simplified, batched over seeds, compiled and replayed."""
