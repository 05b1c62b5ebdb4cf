"""`halfstep doctor`: reports the environment, and runs every GPU check and benchmark. See docs/checking.md."""

from halfstep.scripts.doctor.command import main

__all__ = ["main"]
