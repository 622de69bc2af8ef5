"""This package holds the published methods that halu's detectors are compared with."""
