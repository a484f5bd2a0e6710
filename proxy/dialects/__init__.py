"""The chat APIs that the proxy speaks, one file for each."""
