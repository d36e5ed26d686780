"""`--labels`: ground truth for the samples, and the task's own metric."""

from npufit.reference.labels.labelled import Labels
from npufit.reference.labels.read import read_labels

__all__ = ["Labels", "read_labels"]
