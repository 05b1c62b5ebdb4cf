"""The torch Datasets that a user gives to `engine.train`."""
