"""Getting arrays and NNX state into and out of a call."""
