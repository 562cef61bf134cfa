"""MSSM+: multiscale structural mapping of the cortex, as a BIDS-App."""

__version__ = "0.2.0"
