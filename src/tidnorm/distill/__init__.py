"""Replace a trained model's norms with frozen batch norms, from unlabelled inputs."""

from tidnorm.distill.distilling import distill, distill_report
from tidnorm.distill.fidelity import Fidelity
from tidnorm.distill.report import DistillError, DistillReport

__all__ = ["DistillError", "DistillReport", "Fidelity", "distill", "distill_report"]
