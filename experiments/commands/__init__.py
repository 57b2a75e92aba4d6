"""One file a command. None imports TensorFlow before it has checked what it can without."""
