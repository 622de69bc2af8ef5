"""This package holds the detectors, with one file for each method, behind the interface in `base`."""
