# One random batch over and over, for timing the step with no loader behind it.
name: synthetic
