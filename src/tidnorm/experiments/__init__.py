"""Comparisons of norms on real tasks."""
