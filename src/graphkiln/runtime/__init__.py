"""What stands between a caller and a target: checked feeds, guards, and the variants of a model."""
