"""Findings about memory that is going to run out. docs/forecast.md explains the method."""
