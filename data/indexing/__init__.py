"""What the layouts share: reading folders, tars and tables, naming labels, and caching the result."""
