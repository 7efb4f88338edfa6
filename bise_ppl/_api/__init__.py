"""The calls that users make: arguments in, a labelled result out."""
