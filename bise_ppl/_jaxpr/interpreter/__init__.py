"""Running a traced function with NumPy, for jobs that would be over before XLA had compiled them.

A *rule* takes an equation and its parameters, and gives the NumPy function that does what XLA does, out of
range too. JAX itself runs an equation that has no rule, that has a parameter which its rule does not name, or
whose rule gives None. So a new release of JAX can make a job slower, but cannot change an equation's meaning
by adding to it.
"""
