"""gpuwatch: a GPU cluster monitor. Every module is internal; docs/architecture.md lists what is public."""

__version__ = "0.2.0"
