"""What the host offers: its limit on memory, and files that appear whole or not at all."""
