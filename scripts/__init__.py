"""One module for each `halfstep COMMAND`."""

from halfstep.compat import alias  # importing it makes old module paths work

if __name__ == "scripts":  # its name in earlier releases
    alias(__name__)
