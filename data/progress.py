from rich.console import Console
from rich.progress import Progress


def progress_bar(auto_refresh: bool = True) -> Progress:
    """On stderr, only if that is a terminal, and gone once it ends."""
    console = Console(stderr=True)
    return Progress(console=console, auto_refresh=auto_refresh, transient=True, disable=not console.is_terminal)
