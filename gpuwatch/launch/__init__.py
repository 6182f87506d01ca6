"""gpuwatch run: takes free GPUs, runs a command on them, and reports how it went."""
