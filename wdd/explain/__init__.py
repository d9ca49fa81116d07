"""`wdd explain`: what a decay setting will do, with no training and no torch."""

from wdd.explain.command import main

__all__ = ["main"]
