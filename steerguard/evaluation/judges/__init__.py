"""Ways to tell whether a reply shows the behaviour."""
