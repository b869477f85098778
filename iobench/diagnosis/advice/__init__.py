"""The forecast and the verdict: pure functions of measurements."""

from iobench.diagnosis.advice.verdict import conclude

__all__ = ["conclude"]
