"""Notebook support and execution, the plot style, tables, publishing and the report."""
