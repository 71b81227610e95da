"""From a source to its files, and from a file to rows."""
