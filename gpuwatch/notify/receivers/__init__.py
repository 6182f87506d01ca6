"""One module for each type of receiver, listed in `registry`."""
