"""One module for each `halfstep COMMAND`."""

from halfstep.compat import alias  # this import enables the old module paths

if __name__ == "scripts":  # its name in earlier releases
    alias(__name__)
