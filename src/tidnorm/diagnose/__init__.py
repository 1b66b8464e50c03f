"""TID, the train/eval gap and its causes."""

from tidnorm.diagnose.diagnosing import diagnose
from tidnorm.diagnose.diagnosis import Diagnosis
from tidnorm.diagnose.monitor import Monitor

__all__ = ["Diagnosis", "Monitor", "diagnose"]
