"""How batches and tables look in a terminal and a notebook. Size and time do not grow with the data."""
