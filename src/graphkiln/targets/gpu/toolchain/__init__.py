"""Compiles or interprets Triton source. Only this package and the device functions import Triton."""
