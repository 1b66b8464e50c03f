"""TID, the train/eval gap and its causes."""
