"""Is this file whole? Nothing in here changes a file, unpickles one, or imports torch."""
