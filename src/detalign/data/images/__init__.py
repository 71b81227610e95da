"""Images, from a row's value to the tokens that stand for them. Pillow is imported only once there is one to decode."""
