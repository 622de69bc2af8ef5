"""The experiment file, its overrides and its search spaces."""
