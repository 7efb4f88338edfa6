"""This folder's uses of NumPyro's private names: how an object gives back its constructor's arguments."""

from numpyro.distributions import transforms

# NumPyro usually keeps an argument under its own name, with or without a leading underscore. These arguments
# are kept under a different name.
_KEPT_AS = {"base_distribution": "base_dist", "tseq": "transforms", "transform_shape": "shape"}


def is_inverse(value: object) -> bool:
    """Whether `value` is the `.inv` of a transform."""
    return type(value) is transforms._InverseTransform


def argument(instance: object, name: str) -> object:
    """What the constructor of a distribution, transform or constraint was given as `name`, or None."""
    if name == "validate_args":
        return vars(instance).get("_validate_args")
    if f"_{name}" in vars(instance):
        return vars(instance)[f"_{name}"]
    return getattr(instance, name if hasattr(instance, name) else _KEPT_AS.get(name, name), None)
