"""What msgspec raises for input that is not what it should be."""

import msgspec

MALFORMED = (msgspec.MsgspecError, ValueError, RecursionError)  # the last two for bad UTF-8 and deep nesting
