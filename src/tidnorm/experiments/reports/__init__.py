"""The tables, conclusions and plots of comparisons and studies."""
