"""An experiment file as a whole: its trials, and all that can be checked before it runs."""
