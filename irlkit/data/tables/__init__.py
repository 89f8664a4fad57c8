"""From a table with a row a step to demonstrations, and back."""
