"""What a graph shows about its own tensors: indices, masks, floors, ranges and state."""
