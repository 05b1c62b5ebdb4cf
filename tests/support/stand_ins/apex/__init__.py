"""A CPU stand-in for the parts of NVIDIA's apex that halfstep calls, with their signatures and their pitfalls.

Modelled on apex at commit 6424da3b. Put this package's parent folder on PYTHONPATH to use it.
Where the real kernels would read out of bounds, it raises.
"""

IS_STAND_IN = True
