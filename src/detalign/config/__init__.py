"""One trial's settings and the search over them, typed. Imports no torch."""
