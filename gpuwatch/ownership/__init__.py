"""Works out each GPU process's user, job and granted GPUs. This package does no I/O and reads no clock."""
