"""The paper's ablation tables: each row trains and evaluates a model."""
