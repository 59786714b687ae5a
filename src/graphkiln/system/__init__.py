"""The only code that knows the operating system."""
