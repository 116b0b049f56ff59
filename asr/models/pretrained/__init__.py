"""Pretrained encoders of raw audio, and the heads that are trained on them."""
