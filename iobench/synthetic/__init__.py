"""Seeded stand-in datasets, laid out and compressible like the real ones."""

from iobench.synthetic.recipes import KINDS
from iobench.synthetic.synthesis import Synthesis, synthesize

__all__ = ["KINDS", "Synthesis", "synthesize"]
