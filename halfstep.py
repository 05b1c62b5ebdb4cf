"""Makes this folder the `halfstep` package, whatever it is called, when the folder itself is on sys.path."""

import os

__path__ = [os.path.dirname(__file__)]

if __name__ == "__main__":
    from halfstep.__main__ import main

    main()
