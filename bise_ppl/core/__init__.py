"""The mathematics, on arrays and on functions of arrays. It knows nothing of models or of labels."""
