"""Models whose edges are integers, and the nodes that only move values on the way there."""
