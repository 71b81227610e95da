"""From conversations to token ids and their loss weights."""
