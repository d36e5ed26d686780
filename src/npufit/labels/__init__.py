"""`--labels`: ground truth for the samples, and the task's own metric."""

from npufit.labels.labelled import Labels
from npufit.labels.read import read_labels

__all__ = ["Labels", "read_labels"]
