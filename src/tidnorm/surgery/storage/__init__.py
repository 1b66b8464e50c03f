"""Save and load a model as safetensors and a versioned JSON recipe. Loading runs no code from the files."""

from tidnorm.surgery.storage.folder import is_saved_model, load, read_metadata, save, write_recipe

__all__ = ["is_saved_model", "load", "read_metadata", "save", "write_recipe"]
