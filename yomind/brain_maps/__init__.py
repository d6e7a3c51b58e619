"""Maps of the voxels that carry a text."""
