"""The trainer: config, step, loop, ranks, checkpoints and reporting. docs/architecture.md has its layers."""

from halfstep.compat import alias  # importing it makes the engine's old module paths work

if __name__ == "engine":  # its name in earlier releases
    alias(__name__)
