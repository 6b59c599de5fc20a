"""What happens between a layer's call and a backend."""
