"""How a run decodes: its search, the settings tuned for it, and its calibrated confidences."""
