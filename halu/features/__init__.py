"""What is read from a forward pass: states, logits and the logit lens."""
