"""What the other backends are checked against: `attention` and `mask` in numpy, and `backend` on tensors."""
