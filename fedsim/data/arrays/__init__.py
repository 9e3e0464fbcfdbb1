"""Files of arrays, for training and for prediction: .npz, and the JSON of LEAF."""
