"""Maps of the transport plan over images and words."""
