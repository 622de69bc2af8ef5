"""This package runs a model, to generate outputs and to read their hidden states."""
