"""Benchmarks of minmax against hand-written baselines. Run `make bench` on an idle machine."""
