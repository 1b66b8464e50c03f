"""Replace a trained model's norms with frozen batch norms, from unlabelled inputs."""

from tidnorm.distill.distilling import distill, distill_report
from tidnorm.distill.fidelity import DistillReport, Fidelity

__all__ = ["DistillReport", "Fidelity", "distill", "distill_report"]
