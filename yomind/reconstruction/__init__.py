"""Images from brain activity."""
