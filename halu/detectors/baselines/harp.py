"""HARP (Hu et al., 2025) probes the part of the final states that the unembedding reads least."""

from halu.detectors.baselines.ridge_probe import RidgeProbe


class Harp(RidgeProbe):
    """HARP reads the tap `weak`: the output's mean final state along the unembedding's weakest singular directions."""

    name = "harp"

    def needs(self) -> list[str]:
        return ["weak"]
