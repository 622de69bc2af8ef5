"""This package holds the regressions that several detectors share."""
