"""Running an experiment on this machine: its ranks and devices."""
