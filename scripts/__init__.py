"""One module for each `halfstep COMMAND`."""

if __name__ == "scripts":  # its name in earlier releases
    from halfstep.compat import alias

    alias(__name__)
