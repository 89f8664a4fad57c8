"""Past steps, kept for learning from again."""
