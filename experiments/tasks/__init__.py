"""What is learnt: data, a model, a loss and a metric."""
