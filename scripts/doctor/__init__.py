"""`halfstep doctor`: reports the environment, and runs every GPU check and benchmark. See docs/doctor.md."""

from .command import main

__all__ = ["main"]
