"""The labellings that a posterior's draws never visited, and how much evidence those hold.

Exchanging two components of a mixture gives another mode of the posterior, and so does changing the sign of a
factor together with its loadings. Chains seldom cross between such modes, and a normalising constant that is
found from their draws then counts only the modes that they saw (Frühwirth-Schnatter, 2004).

A model does not say which of its values belong to components or factors. So we try the changes that the
sites' shapes and names suggest, and ask the density which of them leave it about as high.
"""
