"""Running an experiment on Slurm, with one job for each trial."""
