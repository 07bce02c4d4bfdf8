"""Find the best Transformer architecture and pretraining objective for your data and budget."""
