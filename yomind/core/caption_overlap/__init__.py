"""BLEU, ROUGE-L and CIDEr as the COCO caption scorer computes them, in NumPy alone."""
