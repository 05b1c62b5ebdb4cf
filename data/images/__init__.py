"""From a file's bytes to 8-bit pixels."""
