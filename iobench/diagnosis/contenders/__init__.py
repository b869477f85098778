"""What competes in a run: today's loader, libraries, iobench, and trial conversions."""
