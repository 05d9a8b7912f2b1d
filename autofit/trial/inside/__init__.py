"""What runs inside a user's command during a trial. It needs only the standard library and Python 3.9."""
