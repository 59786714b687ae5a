"""Stand-ins for the Python packages of other engines. Their names and arguments are those packages' own."""
