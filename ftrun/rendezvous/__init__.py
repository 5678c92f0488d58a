"""How agents agree: the records, the pure protocol, and the stores that carry them."""
