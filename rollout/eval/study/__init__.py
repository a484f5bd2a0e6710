"""What a study of one harness against many has found: figures, intervals and a plot."""
