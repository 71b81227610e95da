"""The hours that a run or a search would take, before it starts."""
