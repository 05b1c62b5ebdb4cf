"""The trainer: config, step, loop, ranks, checkpoints and reporting. docs/architecture.md has its layers."""

from halfstep.compat import alias  # this import enables the engine's old module paths

if __name__ == "engine":  # its name in earlier releases
    alias(__name__)
