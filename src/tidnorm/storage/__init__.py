"""Save and load a model as safetensors and a versioned JSON recipe. Loading runs no code from the files."""

from tidnorm.storage.folder import is_saved_model, load, needs_instance, read_metadata, save

__all__ = ["is_saved_model", "load", "needs_instance", "read_metadata", "save"]
