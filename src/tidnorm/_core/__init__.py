"""What every verb needs. This file imports nothing, so that the command line starts without torch."""
