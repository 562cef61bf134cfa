"""MSSM+: multiscale structural mapping of the cortex, as a library and as a BIDS-App.

``__init__.pyi`` lists the public names. Each is imported when it is first used, so this import itself is instant.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
