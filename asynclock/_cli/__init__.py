"""The command line. It stands on the public names of the library."""
