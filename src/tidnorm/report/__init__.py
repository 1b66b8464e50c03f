"""HTML pages, plots and terminal tables, from plain data."""
