"""`fuse`: shared fused forwards, and a short description of each model family."""
