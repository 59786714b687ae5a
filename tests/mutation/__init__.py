"""Damages the tests' own models and feeds. Each mutant must give results or a `gk.Error`: `make mutants`."""
