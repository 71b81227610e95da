"""What `detalign data` shows and writes."""
