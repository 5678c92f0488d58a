"""The store that the ranks meet in: a server that speaks the protocol of torch's TCPStore."""
