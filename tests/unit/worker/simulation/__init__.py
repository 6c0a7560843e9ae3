"""Whole workers against a modelled broker, network and handler, on a clock that a seed drives."""
