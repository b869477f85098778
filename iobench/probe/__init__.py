"""What runs inside the user's trainer. It needs only Python 3.8's standard library and `stalls.py`."""
