"""Tables keyed by raw 64-bit ids: the key map, finding keys, admitting them, and listing them."""
