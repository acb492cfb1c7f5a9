"""Records to the terminal, to HTML and to CSV. Nothing is measured here, and users' text stays text."""
