"""`convert` and `verify`."""

from iobench.conversion.api import convert, verify
from iobench.conversion.outcomes import Conversion, Verification, VerificationError

__all__ = ["Conversion", "Verification", "VerificationError", "convert", "verify"]
