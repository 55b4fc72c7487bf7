"""`model.generate` for the causal and the encoder-decoder models of transformers."""
