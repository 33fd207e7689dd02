"""The one exception that users are meant to see."""


class InputError(ValueError):
    """An image, plan, bundle or option that cannot be used. The message is one line and names the cause."""
