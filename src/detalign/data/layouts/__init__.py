"""From rows of any layout to conversations."""
