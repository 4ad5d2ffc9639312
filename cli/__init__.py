"""The command line: each module parses one command, calls the engine and shows the result."""
