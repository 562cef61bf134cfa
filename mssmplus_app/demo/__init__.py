"""Synthetic data for the demo, the tests and the benchmarks."""

DISEASES = ("focal", "diffuse", "one-sided", "adni", "mixed")  # here, so that --help need not load the simulator
