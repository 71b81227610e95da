"""Images in a model: its encoder, and what its language model needs to know of them."""
