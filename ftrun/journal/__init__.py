"""What happened and why: typed events, as an agent writes them and as ftctl reads them."""
