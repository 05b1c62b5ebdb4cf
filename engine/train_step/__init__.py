"""One training step: its ops, its optimizer and its graph."""
