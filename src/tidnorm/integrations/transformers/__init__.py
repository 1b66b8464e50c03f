"""The commands that take a Hugging Face model."""
