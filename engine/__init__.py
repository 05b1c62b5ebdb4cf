"""The trainer: config, step, loop, ranks, checkpoints and reporting."""

if __name__ == "engine":  # its name in earlier releases
    from halfstep.compat import alias

    alias(__name__)
