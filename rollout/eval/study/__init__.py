"""What a study of one harness against many has found: metrics, intervals and a plot."""
