"""The command line: it parses, calls the Python API, and shows the result."""
