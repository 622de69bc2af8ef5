"""The regressions that several detectors share."""
