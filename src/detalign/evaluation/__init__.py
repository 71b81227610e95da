"""Measuring a model: validation on held-out examples, and judging the answers that it writes."""
