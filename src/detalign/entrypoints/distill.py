"""Distillation from a teacher, as a Determined trial."""

from detalign.entrypoints.main import main

if __name__ == "__main__":
    main("distill")
