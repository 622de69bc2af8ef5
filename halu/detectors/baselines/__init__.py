"""The published methods that halu's detectors are compared with."""
