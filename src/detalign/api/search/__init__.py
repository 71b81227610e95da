"""The trials of a run, wherever they are started: their records, and the searcher that stops some of them."""
