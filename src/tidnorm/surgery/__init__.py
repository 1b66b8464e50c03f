"""Changes to a whole model: convert, distill, fold, save and load."""
