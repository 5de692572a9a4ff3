"""The logistic and softmax losses, and the Newton solver that minimises them."""
