"""Pick one of several functions or models per step, and run or train it across devices.

The public names are listed in __init__.pyi. Each is imported on first use, so TensorFlow is not
loaded until one of them needs it.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
