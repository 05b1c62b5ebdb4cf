"""What any job stands on: ranks, device, precision, signals, errors and files."""
