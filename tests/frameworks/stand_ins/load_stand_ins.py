"""Runs as the frameworks' Python starts, and loads the stand-ins for NVIDIA's libraries.

The loader reuses a library whose soname it has already loaded. So these take the place of any that
are installed on the machine, whatever the search path says, and no variable needs passing on.
"""

import ctypes
import os
import sys

_directory = os.path.join(sys.prefix, "stand-ins")
for _name in os.listdir(_directory):
    ctypes.CDLL(os.path.join(_directory, _name))

# The stand-in for cuDNN has no graph API, which PyTorch prefers for convolutions, and for attention
# from compute capability 9.0.
os.environ.setdefault("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
os.environ.setdefault("TORCH_CUDNN_V8_API_DISABLED", "1")
