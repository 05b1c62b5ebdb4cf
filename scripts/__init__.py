"""One module for each `halfstep COMMAND`."""
