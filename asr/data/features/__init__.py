"""Front ends, augmentation and the feature cache."""
