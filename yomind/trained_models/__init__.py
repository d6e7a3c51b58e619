"""A trained model: opening it, its record and card, and captioning with it."""
