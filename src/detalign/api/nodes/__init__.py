"""One trial on ranks that torchrun or Slurm has started, on any number of nodes."""
