"""Write a model for another runtime."""

from tidnorm.export.onnx import export_onnx

__all__ = ["export_onnx"]
