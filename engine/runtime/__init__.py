"""Infrastructure for every job: ranks, device, precision, signals, errors and files."""
