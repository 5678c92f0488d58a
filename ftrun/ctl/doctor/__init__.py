"""`ftctl doctor`: finding out now what would otherwise fail in the night."""
