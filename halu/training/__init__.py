"""This package holds the loop that trains through a frozen model, and its prefix cache."""
