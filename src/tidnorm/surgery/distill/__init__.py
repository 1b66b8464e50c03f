"""Replace a trained model's norms with frozen batch norms, from unlabelled inputs."""

from tidnorm.surgery.distill.distilling import distill, distill_report
from tidnorm.surgery.distill.fidelity import DistillReport, Fidelity

__all__ = ["DistillReport", "Fidelity", "distill", "distill_report"]
