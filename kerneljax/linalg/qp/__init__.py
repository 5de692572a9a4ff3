"""The quadratic program behind every support vector machine."""
