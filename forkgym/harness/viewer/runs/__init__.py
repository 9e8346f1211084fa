"""What the viewer shows of whole runs: their states, scores, curves and differences."""
