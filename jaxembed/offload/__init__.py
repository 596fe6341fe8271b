"""Tables that lie in host memory or on disk, with a cache on the device."""
