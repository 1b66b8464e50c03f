"""What distillation knows of text, pictures and speech: how to pack them, vary them, and make odd ones."""
