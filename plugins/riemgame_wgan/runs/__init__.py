"""How a run proceeds: pre-training, then each branch from that one start, measured and saved on the way."""
