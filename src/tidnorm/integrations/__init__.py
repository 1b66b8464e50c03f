"""Callbacks for training frameworks. Each module imports its own framework, and this one imports none."""
