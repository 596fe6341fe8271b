"""How batches and tables are displayed in a terminal and a notebook, at a cost that ignores their size."""
