"""What a pattern costs a language model: perplexity, recall, speed and cache size."""
