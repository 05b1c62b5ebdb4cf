"""From image files to uint8 batches: index, decode, augment, sample, load."""
