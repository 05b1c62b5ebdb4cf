"""From image files to uint8 batches: index, decode, augment, sample, load."""

if __name__ == "data":  # its name in earlier releases
    from halfstep.compat import alias

    alias(__name__)
