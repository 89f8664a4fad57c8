"""Ways to find a good policy for a given reward."""
