"""From users' files and seqio Tasks to batches."""
