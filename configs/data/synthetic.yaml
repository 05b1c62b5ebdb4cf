# Repeats one random batch, to time the step without data loading.
name: synthetic
