"""This package holds the label rules, one in each file, and the `Labeller` that chooses and applies one."""

from halu.labels.rules.base import LABELS, Case, Label, LabelRule
from halu.labels.rules.config import LabelConfig
from halu.labels.rules.labeller import RULES, Labeller

__all__ = ["LABELS", "RULES", "Case", "Label", "LabelConfig", "LabelRule", "Labeller"]
