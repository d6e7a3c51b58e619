"""`yomind crossval`: one training per fold, and the pooled scores of their held-out trials."""
