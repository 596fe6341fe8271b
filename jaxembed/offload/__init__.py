"""Tables stored in host memory or on disk, with a cache on the device."""
