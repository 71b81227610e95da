"""Answers of several turns, in which a model calls tools and reads their results."""
