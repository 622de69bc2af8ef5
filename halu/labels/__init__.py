"""This package decides whether an output is a hallucination. `rules` applies the other modules to a data set."""
