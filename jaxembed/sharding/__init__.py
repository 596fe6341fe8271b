"""Tables spread over a mesh of devices."""
