"""What a GPU looked like when a process vanished from it, and whether that was likely an OOM."""
