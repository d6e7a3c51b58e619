"""A reader for each source of fMRI data, and the writer and reader of the dataset format."""
