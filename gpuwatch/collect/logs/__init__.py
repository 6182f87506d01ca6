"""Follows the logs of GPU processes, and reads their ends when the processes exit. See docs/security.md."""
