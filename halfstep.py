"""Makes a checkout the `halfstep` package, whatever its folder is called. An installed halfstep does not use this."""

import os

__path__ = [os.path.dirname(__file__)]

if __name__ == "__main__":
    from halfstep.__main__ import main

    main()
