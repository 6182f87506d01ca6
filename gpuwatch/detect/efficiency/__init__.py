"""Findings about jobs that make little use of their GPUs."""
