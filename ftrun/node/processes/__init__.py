"""Starting ranks and helpers, hearing from them, and ending them."""
